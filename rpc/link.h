#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "connection.h"
#include "link_journal.h"
#include "node_state.h"
#include "os/polite_mutex.h"
#include "protocol/session.h"

namespace oxcart::rpc {

/// All dealings with one other name: its session, made safe for threads, and the connection that
/// currently carries it. Futures are completed, and the service called, with no lock held.
///
/// A link that is named by a glob never has a connection. Its calls wait to be handed over.
class Link : public std::enable_shared_from_this<Link> {
 public:
  /// Whether the caller stays until `end_loan`, so that blocks need not be copied for a socket.
  enum class Blocks : std::uint8_t { kCopied, kLent };

  struct Submission {
    TimePoint now;
    CallTerms terms;
    const Payload& payload;
    Blocks blocks;
    Interrupt interrupt;
    /// Set if another link would do as well. It says whether this one is still worth waiting for.
    std::function<bool(const Link&)> is_best{};
  };

  /// The IP addresses of a connection's ends. One on loopback is empty.
  struct Hosts {
    std::string own;    ///< Of the TCP socket that a dialler began on, wherever it went from there.
    std::string other;  ///< Empty on a Unix socket.
  };

  /// What a sweep brings to a link.
  struct Circumstances {
    TimePoint now;
    /// Why a name may have no link.
    std::function<std::string(const std::string& name)> trouble;
    /// Set if every address that was dialled has refused authentication.
    std::optional<std::string> auth_failure;
  };

  /// And what it learns.
  struct Report {
    TimePoint next_sweep = kNever;
    std::uint64_t stream = 0;  ///< See `Session::stream`.
    std::string host;
    std::vector<Notice> notices;
    bool is_up = false;
    bool is_wanted = false;  ///< Calls wait for it to come up.
  };

  Link(std::shared_ptr<NodeState> node_state, std::string name);

  const std::string& name() const { return name_; }
  NodeState& node_state() const { return *node_state_; }

  /// Null if the link must be looked up again. If it waits, it brings `submission.now` up to date.
  std::shared_ptr<Call> submit(Submission& submission);
  /// See `Arena::reserve`. Null too if there is no arena.
  Block allocate(std::size_t size);
  void end_loan(CallId id);
  bool cancel(CallId id);
  /// Nothing unless it is up, and its peer takes new calls.
  std::optional<Replica> as_replica(std::string_view function, TimePoint now);

  void reply(const Request& request, const Payload& payload, TimePoint now);
  void fail(const Request& request, const Error& error);
  Request::Status why_abandoned(const Request& request);
  void list_functions(std::span<const FunctionList::Change> changes);
  void deliver(const Budget::Order& order);

  // For the connection.
  void receive_request(const Connection& from, Frame& frame);
  /// Any other frame.
  void receive(const Connection& from, Frame& frame, TimePoint now);
  void on_heard(const Connection& from);
  /// Returns false, having done nothing, if another thread wants the link.
  bool try_flush();
  void cut(const Connection& connection, std::string_view reason);
  void end(const Connection& connection, std::string_view reason);

  // For the I/O thread. See `Session`.
  ResumePoint accept(const Offer& offer);
  void forgo(std::uint64_t attempt);
  void attach(std::unique_ptr<Stream> stream, const Agreement& agreement, Hosts hosts);
  void on_redial(std::uint64_t instance, FailureDetector::Redial redial);
  std::uint64_t stream() const;
  bool has_stream() const { return stream() != 0; }
  bool is_with(std::uint64_t instance) const;
  bool is_sound(std::uint64_t instance) const;
  void send_notice(std::uint64_t stream, const Notice& notice);

  /// Does what is due: heartbeats, deadlines and trimming the arena. An idle link retires, unless
  /// it is to be kept, and takes no calls after that.
  Report sweep(const Circumstances& circumstances, bool keep);
  bool is_retired() const;
  bool has_backlog() const;
  std::optional<OutgoingCalls::Unsent> peek_unsent();
  /// While a glob's link diverts, a new call waits for the backlog to go, and then looks again.
  /// So it neither overtakes that, nor gets past the flow control of the matches.
  void divert(bool diverts);
  /// Moves the first call of the backlog to `target`. Returns false if there is none.
  bool hand_over(const std::shared_ptr<Link>& target);

  // For closing, in this order.
  bool is_busy() const;
  void say_goodbye(const Error& reason);
  /// Whether closing the socket now could destroy bytes that the other end has yet to read.
  bool should_linger() const;
  void disconnect(std::string_view reason);

  // These add to `stats`.
  void report(NodeStats& stats) const;
  void report_calls(NodeStats& stats) const;

 private:
  using Lock = std::unique_lock<PoliteMutex>;

  bool is_own() const { return name_ == node_state_->options.name; }
  bool must_look_again(const Submission& submission) const;
  std::optional<CallId> wait_for_credit(Submission& submission, const std::shared_ptr<Call>& call,
                                        Lock& lock);
  /// Null unless it is up. An arena that it has is about to be used.
  std::shared_ptr<Connection> connection_for_blocks();
  OutgoingMessage prepare(const Payload& payload, Blocks blocks, TimePoint& now, Lock& lock);
  void send_call(CallId id, OutgoingMessage& parcel, TimePoint deadline, TimePoint now, Lock& lock);
  /// Returns the load that is left.
  std::uint32_t count_answer(const Request& request) const;
  void tell_budget(std::uint64_t stream, const Frame& frame);
  std::string describe_trouble(const Circumstances& circumstances) const;
  /// Applies `change` to the session, and carries out what comes of it.
  template <typename Change>
  void update(Lock& lock, const Change& change);
  template <typename Change>
  void update(Lock& lock, const Change& change, Effects& effects);
  void settle(Lock& lock, Effects& effects);
  void settle_change(Lock& lock, Effects& effects);
  void carry_out(Effects& effects);
  void finish(std::vector<Effects::Ending>& ended);

  const std::shared_ptr<NodeState> node_state_;
  const std::string name_;
  Signal credit_returned_;
  std::vector<Effects::Ending> spare_endings_;  // The reader's. It is empty, but has capacity.

  mutable PoliteMutex mutex_;
  Session session_;
  std::shared_ptr<Connection> connection_;
  LinkJournal journal_;
  Hosts hosts_;
  std::uint64_t resumes_ = 0;
  std::uint64_t calls_sent_ = 0;
  std::uint64_t calls_received_ = 0;
  TimePoint next_trim_ = kNever;
  std::optional<Error> closed_;
  bool diverts_ = false;
  bool retired_ = false;
};

template <typename Change>
void Link::update(Lock& lock, const Change& change) {
  Effects effects;
  update(lock, change, effects);
}

template <typename Change>
void Link::update(Lock& lock, const Change& change, Effects& effects) {
  try {
    change(effects);
  } catch (...) {
    settle(lock, effects);
    throw;
  }
  settle(lock, effects);
}

}  // namespace oxcart::rpc
