#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "oxcart/rpc/call_mode.h"
#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/name_map.h"
#include "oxcart/rpc/options.h"
#include "oxcart/rpc/recycling.h"
#include "protocol/call_counters.h"
#include "protocol/credit.h"
#include "protocol/effects.h"
#include "protocol/frame_writer.h"
#include "protocol/function_list.h"
#include "protocol/grant.h"
#include "protocol/health.h"
#include "protocol/names.h"
#include "protocol/replica_choice.h"

namespace oxcart::rpc {

struct CallTerms {
  std::string_view function;
  std::uint64_t bytes = 0;
  /// For a streaming call, it bounds only the wait for credit. See `await_item`.
  TimePoint deadline = kNever;
  std::int32_t priority = 0;
  TimePoint start{};
  CallMode mode = CallMode::kCall;
  /// It can be sent again, so it does not wait in the backlog past the end of a stream.
  bool is_routed = false;
  bool has_other_matches = false;
  /// A session's resets and closing do not, so their success says nothing of the function.
  bool runs_handler = true;
};

/// For a message that is past `max_message_bytes`.
Error too_large(std::uint64_t bytes, const Limits& limits, bool has_run);

/// The calls that a peer has made to one other name, and their credit.
///
/// A call waits in a backlog until the link is up and has credit for it. It is then sent, once:
/// it belongs to that stream, and fails with it. The backlog outlives streams. Calls to functions
/// that share a queue at the server leave it in order.
class OutgoingCalls {
 public:
  /// Orders the callers that wait for credit. It is zero until a caller has to wait.
  using WaiterId = std::uint64_t;

  /// A call on its way from one destination to another.
  struct Unsent {
    std::shared_ptr<CallState> call;
    std::string function;
    CallTerms terms;
    OutgoingMessage message{};
  };

  OutgoingCalls(std::string peer, const Limits& own_limits, CallId last_call);
  /// For a glob's queue: ids follow the times at which calls started, so that one which comes back
  /// to the queue has its old place.
  void order_by_start() { is_ordered_by_start_ = true; }

  // For `LinkProtocol`.

  struct Agreed {
    Limits limits;
    std::optional<std::uint64_t> ungranted;  ///< Calls need a grant to hold more than this.
    bool has_modes;                          ///< Without it, only plain calls can be sent.
  };
  /// Calls are sent from now on.
  void open(FrameWriter& writer, const Agreed& agreed, TimePoint now, Effects& effects);
  /// Whether the present stream has been up.
  bool is_open() const { return writer_ != nullptr; }
  /// New calls wait in the backlog until the next `open`.
  void pause() { sending_ = false; }
  /// Ends the calls that were sent as lost. They keep their credit, since the stream may go on.
  void give_up_sent(std::string_view reason, Effects& effects);
  /// The stream has ended. A call has not run if it is unacknowledged, and ends past the position
  /// `read_at_most`. The backlog goes too if its blocks may lie in that stream's arena.
  void close(std::string_view reason, std::uint64_t read_at_most, bool with_backlog,
             Effects& effects);
  /// Throws `ProtocolError` unless an answer to `id` is due.
  void expect_answer(CallId id) { in_flight(id); }
  /// Returns the call that the answer ends, or null if it has ended here already.
  std::shared_ptr<CallState> on_answer(CallId id, std::optional<ErrorKind> error, TimePoint now,
                                       Effects& effects);
  /// Returns the call that the item is for, or null if it has ended here. Throws `ProtocolError`
  /// unless it is a streaming call with room in its window.
  CallState* on_item(CallId id, std::uint32_t cost, TimePoint now);
  /// Uses the credit that an answer gave back. It may throw, so that call's end is recorded first.
  void send_backlog(TimePoint now, Effects& effects);
  void on_listed(const FunctionList::Change& change, TimePoint now, Effects& effects);
  void on_granted(std::string_view function, std::uint64_t bytes, TimePoint now, Effects& effects);
  void on_recalled(std::string_view function);

  // For callers. Credit is taken first and the bytes follow, so that large ones are copied
  // with no lock held.

  /// Returns nothing if the function has no credit for it. `waiter` is then set, and the caller
  /// must come back with it or `leave`. Throws if the message is past the limit.
  std::optional<CallId> begin(const CallTerms& terms, std::shared_ptr<CallState> call,
                              WaiterId& waiter);
  void leave(const CallTerms& terms, WaiterId waiter);
  /// Callers wait for a grant before they copy their bytes, in case the server has no room. This
  /// says that the grant is slow to come, and lets their calls into the backlog meanwhile.
  void stop_expecting_grant(const CallTerms& terms);
  /// The error of a caller whose deadline has passed while it waited. It is counted.
  Error overloaded(const CallTerms& terms);
  /// Sends the call, or keeps it until it can. Does nothing if the call has ended since.
  void send(CallId id, OutgoingMessage& message, TimePoint now, Effects& effects);
  void cancel(CallId id, TimePoint now, Effects& effects);
  /// The reader of a streaming call has taken so many items. Unless more have come, the call now
  /// has `deadline` until one does. Returns false if the call is not here.
  bool await_item(CallId id, std::uint64_t taken, TimePoint deadline);
  /// Makes room for more items, in the place of those that the reader has taken.
  void on_items_read(CallId id, std::uint32_t cost);
  /// Fails the calls that are due, and returns the next deadline. `link_problem` says what is wrong
  /// with the link, if anything is.
  TimePoint expire(TimePoint now, const std::function<std::string()>& link_problem,
                   Effects& effects);
  void fail_backlog(ErrorKind kind, std::string_view reason, Effects& effects);
  /// The node is closing. The calls are cancelled, unless `reason` is of a more telling kind.
  void fail_all(const Error& reason, Effects& effects);

  /// The first call of the backlog, without the call itself and its message.
  std::optional<Unsent> peek_unsent();
  /// Takes the first call out of the backlog.
  std::optional<Unsent> take_unsent();
  /// Like `begin`, for a call that has had its wait for credit or cannot wait.
  CallId adopt(const CallTerms& terms, std::shared_ptr<CallState> call);
  /// For a session whose opening succeeded.
  void on_session_closed(std::string_view function);

  std::size_t size() const { return calls_.size(); }
  std::size_t load() const { return calls_.size() - reserved_; }
  bool has_backlog() const { return backlog_size_ > 0; }
  bool is_idle() const { return calls_.empty() && waiters_ == 0; }
  bool is_awaited() const;
  /// Fills in everything but the load.
  Replica as_replica(std::string_view function, TimePoint now);
  const CallCounters& counters() const { return counters_; }

 private:
  // Falling priority, then age.
  using Place = std::pair<std::int64_t, std::uint64_t>;

  struct Route {
    Credit admitted;  // Sent or not: it bounds this end's memory.
    Credit sent;      // It bounds the other end's, whose window may turn out smaller.
    Credit backlogged;
    std::map<Place, OutgoingMessage> backlog;
    std::set<Place> waiters;
    std::uint64_t calls = 0;
    std::uint64_t openings = 0;  // Those of the calls that open a session.
    bool ran_short = false;      // Its credit has run out since it was last idle.
    bool is_new = true;
    CallStats* stats = nullptr;

    // These start anew with each stream.
    FunctionList::Entry listed;
    Grant grant;
    Health health;
    std::uint64_t given_up = 0;  // Calls that have ended here, and that have yet to be answered.
    std::uint64_t flowing = 0;   // Streaming calls that go on, and have had an item.
    std::uint64_t sessions = 0;  // Opened, and not yet closed from here.
    TimePoint last_progress;     // An answer or a grant came, or a call went after a rest.
  };
  using Routes = NameMap<Route>;

  struct Outgoing {
    std::shared_ptr<CallState>
        call;  // Null once it has ended here. The credit waits for the answer.
    Routes::Entry* route;
    std::uint64_t bytes;
    TimePoint start;
    TimePoint deadline;
    std::int32_t priority;
    CallMode mode;
    bool is_routed;
    bool has_other_matches;
    bool runs_handler;
    bool sent = false;
    bool awaits_grant = false;  // It would have been sent otherwise, so it ends with the stream.
    std::uint32_t unread = 0;  // The cost of the items that the server has not been told were read.
    std::uint64_t items = 0;
  };
  using Calls = RecycledMap<CallId, Outgoing>;

  static Place place_of(std::int32_t priority, std::uint64_t age) {
    return {-std::int64_t{priority}, age};
  }
  Routes::Entry& route_to(std::string_view function);
  void restart(Routes::Entry& route);
  FunctionList::Entry look_up(std::string_view function) const;
  bool must_wait_for_grant(Routes::Entry& route, const CallTerms& terms);
  void ask(Routes::Entry& route, std::uint64_t bytes, std::int32_t priority);
  void release_surplus(Routes::Entry& route);
  CallId admit(Routes::Entry& route, const CallTerms& terms, TimePoint deadline,
               std::shared_ptr<CallState> call);
  Calls::iterator in_flight(CallId id);
  bool has_credit(const Outgoing& outgoing) const;
  bool can_send(const Outgoing& outgoing) const;
  bool is_next_in_queue(const Route& route) const;
  const Outgoing& first_of(const Route& route);
  template <typename Filter>
  Route* first_in_backlog(const Filter& is_eligible);
  void transmit(Calls::iterator entry, OutgoingMessage& message, TimePoint now, Effects& effects);
  /// Takes the call out, as it ends here.
  static std::shared_ptr<CallState> take_call(Outgoing& outgoing);
  /// Ends the call here. `what` follows its description, and may depend on whether it has left.
  template <typename What>
  void give_up(Calls::iterator entry, ErrorKind kind, const What& what, Effects& effects);
  static void count(const Outgoing& outgoing, std::optional<ErrorKind> error, TimePoint now);
  template <typename Visit>
  void for_each_awaited(const Visit& visit);
  void forget(Calls::iterator entry);
  void drop_if_idle(Routes::Entry& route);
  std::string describe(const Outgoing& outgoing) const;

  const std::string peer_;
  const Limits own_limits_;
  Limits limits_;
  FrameWriter* writer_ = nullptr;
  bool sending_ = false;
  bool has_modes_ = false;
  bool is_closing_ = false;
  bool is_ordered_by_start_ = false;
  std::optional<std::uint64_t> ungranted_;
  std::optional<FunctionList> functions_;  // The other end's, if it lists them.
  CallCounters counters_;

  Routes routes_;
  Calls calls_;
  std::size_t backlog_size_ = 0;
  std::size_t sent_count_ = 0;
  std::size_t reserved_ = 0;
  std::size_t waiters_ = 0;
  CallId last_call_;
  WaiterId last_waiter_ = 0;
};

}  // namespace oxcart::rpc
