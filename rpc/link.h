#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "connection.h"
#include "hub.h"
#include "oxcart/rpc/future.h"
#include "oxcart/rpc/node.h"
#include "protocol/session.h"

namespace oxcart::rpc {

/// All dealings with one other name: its session, made safe for threads, and the connection that
/// currently carries it. Futures are completed, and the service called, with no lock held.
class Link : public std::enable_shared_from_this<Link> {
 public:
  /// Whether the caller stays until `end_loan`, so that blocks need not be copied for a socket.
  enum class Blocks : std::uint8_t { kCopied, kLent };

  Link(std::shared_ptr<Hub> hub, std::string name);

  const std::string& name() const { return name_; }
  Hub& hub() const { return *hub_; }

  /// Null if the link has been retired, and must be looked up again.
  std::shared_ptr<Call> submit(std::string_view function, const Payload& payload, Blocks blocks,
                               TimePoint deadline, Interrupt interrupt);
  void end_loan(CallId id);
  bool cancel(CallId id);

  void reply(Ticket ticket, const Payload& payload);
  void fail(Ticket ticket, const Error& error);

  // For the connection.
  void receive(const Connection& from, Frame& frame);
  void lose(const Connection& connection, std::string_view reason);

  // For the I/O thread.
  /// Replaces the connection, if there is one.
  void attach(std::unique_ptr<Stream> stream, const Limits& agreed, std::uint64_t instance);
  /// The instance of the peer at the other end, while there is a connection.
  std::optional<std::uint64_t> instance() const;
  /// Expires calls and trims the arena. Returns when that is next needed.
  TimePoint sweep(TimePoint now, std::string_view dial_errors);
  /// Succeeds when there is no connection and no call. The link takes no calls after that.
  bool retire();

  // For closing, in this order.
  bool is_busy() const;
  void say_goodbye(const Error& reason);
  /// Whether closing the socket now could destroy bytes that the other end has yet to read.
  bool should_linger() const;
  void disconnect(std::string_view reason);

  /// Adds to `stats`.
  void report(NodeStats& stats) const;

 private:
  Parcel prepare(const Payload& payload, Blocks blocks, std::unique_lock<std::mutex>& lock);
  void receive_request(const Connection& from, Frame& frame);
  void finish(Session::Endings& ended);

  const std::shared_ptr<Hub> hub_;
  const std::string name_;
  Signal credit_returned_;

  mutable std::mutex mutex_;
  Session session_;
  std::shared_ptr<Connection> connection_;
  std::uint64_t instance_ = 0;
  std::string last_error_;
  Traffic past_traffic_;
  TimePoint next_trim_ = kNever;
  std::optional<Error> closed_;
  bool retired_ = false;
};

}  // namespace oxcart::rpc
