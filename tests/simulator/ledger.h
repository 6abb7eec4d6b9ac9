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
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/message.h"
#include "protocol/frame.h"
#include "protocol/handshake.h"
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
  TimePoint deadline = kNever;
  std::int32_t priority = 0;
  std::int64_t rows = 1;
  bool lends = false;
  bool raises = false;
  bool may_be_lost = false;
};

/// The truth about one call, which no process has.
struct Record : Plan {
  std::uint64_t number = 0;
  const Host* host = nullptr;
  std::uint64_t caller = 0;  ///< Processes are told apart by their instances.
  Duration timeout{};
  Content request{};
  Content reply{};

  std::uint64_t admission = 0;  ///< Counts the calls that had their credit before it did.
  TimePoint due = kNever;
  std::uint64_t server = 0;
  std::int64_t rows_started = 0;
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
  Record& on_arrival(const Frame& frame, TimePoint deadline, const Hello& server);
  void on_start(Record& record, std::int64_t offset, std::int64_t rows, bool is_batched);
  void on_end(Record& record, const std::variant<Message, Error>& outcome);
  /// Its own calls need not end. Those that it was serving must by `noticed_by`.
  void on_death(std::uint64_t instance, TimePoint noticed_by);

  std::size_t size() const { return records_.size(); }
  std::size_t results() const { return results_; }
  /// Null if every call has ended.
  const Record* first_open() const;

 private:
  Content make_content(std::uint64_t number, std::size_t bytes);
  void check_error(Record& record, const Error& error) const;

  World& world_;
  std::deque<Record> records_;
  std::size_t results_ = 0;
  // The key is a caller, a server, a function and a priority.
  std::map<std::tuple<std::uint64_t, std::uint64_t, std::string_view, std::int32_t>, std::uint64_t>
      last_started_;
};

}  // namespace oxcart::rpc::simulator
