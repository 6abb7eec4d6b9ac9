#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "link/connection.h"
#include "link/destination.h"
#include "link/link_log.h"
#include "protocol/link_protocol.h"

namespace oxcart::rpc {

/// All dealings with one other peer: its `LinkProtocol` under a lock, and the connection that
/// carries it at present. Futures are ended, and the service is called, with no lock held.
class Link final : public Destination, public std::enable_shared_from_this<Link> {
 public:
  /// The IP addresses of a connection's ends. One on loopback is empty.
  struct Hosts {
    std::string own;    ///< Of the TCP socket that a dialler began on, wherever it went from there.
    std::string other;  ///< Empty on a Unix socket.
  };

  Link(std::shared_ptr<NodeState> node_state, std::string name);

  // For callers.
  bool cancel(CallId id) override;
  void copy_borrowed(CallId id) override;
  void on_items_read(CallId id, std::uint32_t cost);
  /// The life that calls can be bound to, or 0.
  std::uint64_t life() const;
  /// Submits the call that closes a session, with no wait for credit and no deadline.
  void close_session(Submission& submission, const std::shared_ptr<CallState>& call,
                     bool has_opened);
  bool adopt(OutgoingCalls::Unsent& call) override;
  /// See `Arena::reserve`. The block is null too if there is no arena.
  Block allocate(std::size_t size);
  /// Returns nothing unless the link is up, and its peer takes new calls.
  std::optional<Replica> as_replica(std::string_view function, TimePoint now);

  // For serving.
  void fail(const Request& request, const Error& error);
  // These two return false if they have failed the request instead.
  bool reply(const Request& request, const Payload& payload, TimePoint now);
  bool send_item(const Request& request, const Payload& payload, TimePoint now);
  Request::Status why_abandoned(const Request& request);
  void list_functions(std::span<const FunctionList::Change> changes);
  void deliver(const Budget::Command& command);

  // For the connection.
  void receive_request(const Connection& from, Frame& frame);
  /// Takes any other frame.
  void receive(const Connection& from, Frame& frame, TimePoint now);
  void on_heard(const Connection& from);
  /// Returns false, having done nothing, if another thread wants the link.
  bool try_flush();
  void cut(const Connection& connection, std::string_view reason);
  void end(const Connection& connection, std::string_view reason);

  // For the I/O thread. See `LinkProtocol`.
  ResumePoint accept(const Offer& offer);
  void forgo(std::uint64_t attempt);
  void attach(std::unique_ptr<ByteStream> stream, const Agreement& agreement, Hosts hosts);
  void on_redial(std::uint64_t instance, FailureDetector::Redial redial);
  std::uint64_t stream() const;
  bool has_stream() const { return stream() != 0; }
  bool is_with(std::uint64_t instance) const;
  bool is_sound(std::uint64_t instance) const;
  void send_notice(std::uint64_t stream, const Notice& notice);
  /// Does what is due: heartbeats, deadlines and trimming the arena. An idle link retires.
  SweepReport sweep(const SweepInput& input);

  /// See `LinkProtocol::on_exit`.
  void on_exit(std::string_view cause);

  // For closing, in this order.
  bool is_busy() const override;
  void say_goodbye(const Error& reason) override;
  /// Whether closing the socket now could destroy bytes that the other end has yet to read.
  bool should_linger() const;
  void disconnect(std::string_view reason);

  /// Returns nothing while there is no connection.
  std::optional<LinkStats> stats() const;
  void add_to(NodeStats& stats) const;

 private:
  OutgoingCalls& outgoing() OXCART_REQUIRES(mutex_) override { return protocol_.outgoing(); }
  Intake intake(const Submission& submission) const OXCART_REQUIRES(mutex_) override;
  void send(CallId id, Submission& submission, HeldLock& lock) OXCART_RELEASE(mutex_) override;
  void send_prepared(CallId id, OutgoingMessage& message, TimePoint deadline, TimePoint now,
                     HeldLock& lock) OXCART_RELEASE(mutex_);

  bool is_own() const { return name_ == node_state_->options.name; }
  /// Null unless the link is up. If it has an arena, that is about to be used.
  std::shared_ptr<Connection> connection_for_blocks() OXCART_REQUIRES(mutex_);
  /// If there is much to copy, it releases the lock meanwhile and brings `now` up to date.
  OutgoingMessage prepare(const Payload& payload, Blocks blocks, TimePoint& now)
      OXCART_REQUIRES(mutex_) {
    if (payload.blocks.empty() && payload.schema.size() + payload.body.size() <= kMaxContentBytes) {
      return {payload.schema, payload.body};
    }
    return prepare_large(payload, blocks, now);
  }
  OutgoingMessage prepare_large(const Payload& payload, Blocks blocks, TimePoint& now)
      OXCART_REQUIRES(mutex_);
  /// Returns how many calls the node has yet to answer.
  std::uint32_t count_answer(const Request& request) const;
  void tell_budget(std::uint64_t stream, const Frame& frame);
  std::string describe_problem(const SweepInput& input) const OXCART_REQUIRES(mutex_);
  std::optional<LinkStats> current_stats() const OXCART_REQUIRES(mutex_);

  /// Applies `change` to the protocol under the lock, and then carries out its effects.
  template <typename Change>
  void update(const Change& change) OXCART_EXCLUDES(mutex_) {
    HeldLock lock(mutex_);
    Effects effects;
    update(lock, effects, change);
  }
  template <typename Change>
  void update(HeldLock& lock, Effects& effects, const Change& change) OXCART_RELEASE(mutex_) {
    try {
      change(effects);
    } catch (...) {
      unlock_and_carry_out(lock, effects);
      throw;
    }
    unlock_and_carry_out(lock, effects);
  }
  void unlock_and_carry_out(HeldLock& lock, Effects& effects) OXCART_RELEASE(mutex_);
  void follow_state_change(HeldLock& lock, Effects& effects) OXCART_RELEASE(mutex_);
  void carry_out(Effects& effects);

  // Only the thread that reads this link uses it. It is empty, and kept for its capacity.
  std::vector<Effects::Ending> spare_endings_;

  LinkProtocol protocol_ OXCART_GUARDED_BY(mutex_);
  std::shared_ptr<Connection> connection_ OXCART_GUARDED_BY(mutex_);
  LinkLog log_ OXCART_GUARDED_BY(mutex_);
  Hosts hosts_ OXCART_GUARDED_BY(mutex_);
  std::uint64_t resumes_ OXCART_GUARDED_BY(mutex_) = 0;
  std::uint64_t calls_sent_ OXCART_GUARDED_BY(mutex_) = 0;
  std::uint64_t calls_received_ OXCART_GUARDED_BY(mutex_) = 0;
  TimePoint next_trim_ OXCART_GUARDED_BY(mutex_) = kNever;
};

}  // namespace oxcart::rpc
