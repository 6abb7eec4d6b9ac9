#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <variant>
#include <vector>

#include "network.h"
#include "oxcart/rpc/call_mode.h"
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/message.h"
#include "protocol/frame.h"
#include "protocol/handshake.h"
#include "protocol/link_protocol.h"
#include "world.h"

namespace oxcart::rpc::simulator {

struct Content {
  Payload payload() const { return {schema, body, blocks}; }
  bool is_same_as(const Message& message) const;

  std::string_view schema;
  std::string body;  ///< It starts with the number of its call.
  std::vector<std::string_view> blocks;
};

/// What a caller means to do.
struct Plan {
  std::string to;
  std::string_view function;
  std::size_t request_bytes = 0;
  std::size_t reply_bytes = 0;
  /// A stream's is that of its wait for credit, and then of each wait for an item.
  TimePoint deadline = kNever;
  std::int32_t priority = 0;
  std::int64_t rows = 1;
  bool lends = false;
  bool raises = false;
  bool may_be_lost = false;
  CallMode mode = CallMode::kCall;
  bool is_posted = false;  ///< It is in a session, and does not wait for credit.
  std::vector<std::size_t> item_bytes{};
  Duration item_pause{};  ///< The longest that the server takes over an item.
  Duration read_pause{};  ///< The longest that the reader rests, now and then.
};

/// The truth about one call, which no process has.
struct Record : Plan {
  std::uint64_t number = 0;
  const Host* host = nullptr;
  std::uint64_t caller = 0;  ///< Processes are told apart by their instances.
  Duration timeout{};
  Content request{};
  Content reply{};
  std::vector<Content> items{};
  Record* session = nullptr;  ///< The call that opened it.

  std::uint64_t admission = 0;  ///< Counts the calls that had their credit before it did.
  TimePoint due = kNever;       ///< By when it must notice that its server has died.
  std::uint64_t server = 0;
  std::uint64_t life = 0;             ///< Of the server's link. No two in a run have the same.
  std::uint64_t last_in_session = 0;  ///< The admission of its session's latest arrival.
  std::int64_t rows_started = 0;
  std::size_t items_sent = 0;
  std::size_t items_arrived = 0;
  std::uint64_t unread = 0;  ///< The cost of the items that were sent, and have not been taken.
  bool met_old_peer = false;
  bool was_cancelled = false;
  bool server_saw_cancel = false;
  bool is_said_not_to_run = false;
  bool has_ended = false;
};

/// Follows every call, and throws a `Violation` when a guarantee is broken.
class Ledger {
 public:
  explicit Ledger(World& world) : world_(world) {}

  Record& open(const Plan& plan, const Host& host, std::uint64_t caller);
  /// Finds the record of a request that has come in.
  Record& on_arrival(const Frame& frame, const LinkProtocol::Arrival& arrival, const Hello& server,
                     std::uint64_t life);
  void on_start(Record& record, std::int64_t offset, std::int64_t rows, bool is_batched);
  /// Returns the item to send.
  const Content& on_item_sent(Record& record);
  void on_item_arrived(Record& record, const Message& item);
  static void on_item_taken(Record& record, const Message& item);
  void on_end(Record& record, const std::variant<Message, Error>& outcome);
  /// Its own calls need not end. Those that it was serving must by `noticed_by`.
  void on_death(std::uint64_t instance, TimePoint noticed_by);

  const Totals& totals() const { return totals_; }
  /// Null if every call has ended.
  const Record* first_open() const;

 private:
  Content make_content(std::uint64_t number, std::size_t bytes);
  void check_error(Record& record, const Error& error) const;

  World& world_;
  std::deque<Record> records_;
  Totals totals_;
  // The key is a caller, a server, a function and a priority.
  std::map<std::tuple<std::uint64_t, std::uint64_t, std::string_view, std::int32_t>, std::uint64_t>
      last_started_;
};

}  // namespace oxcart::rpc::simulator
