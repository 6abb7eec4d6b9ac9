#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <variant>
#include <vector>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/options.h"
#include "protocol/credit.h"
#include "protocol/frame.h"
#include "protocol/names.h"
#include "protocol/schema_table.h"
#include "protocol/sequencer.h"

namespace oxcart::rpc {

struct Call;
using CallId = std::uint64_t;
/// Names an incoming call. Unlike the caller's id, it is not reused when the caller restarts.
using Ticket = std::uint64_t;

/// Where a session's frames go.
class FrameSink {
 public:
  virtual ~FrameSink() = default;
  /// `more_soon` hints that other frames will follow, with which this one may share a write.
  virtual void send(const FrameHeader& header, std::string_view name, Parcel& parcel,
                    bool more_soon) = 0;
};

/// The calls between this peer and one other name, as a state machine with no I/O, threads or
/// clock. Frames and the time go in; frames and the ends of calls come out.
///
/// Calls that are made while there is no connection wait in a backlog. Those that were sent on a
/// connection fail when it is lost, and are never sent again.
class Session {
 public:
  /// An outgoing call has ended. `call` is whatever `begin_call` was given.
  struct Ending {
    std::shared_ptr<Call> call;
    std::variant<Message, Error> outcome;
  };
  using Endings = std::vector<Ending>;

  /// An incoming call, which must get one `reply` or `fail`.
  struct Arrival {
    Ticket ticket;
    TimePoint deadline;
  };

  Session(std::string peer, const Limits& own_limits);

  bool is_open() const { return wire_.has_value(); }
  /// `sink` must outlive the connection.
  void open(FrameSink& sink, const Limits& agreed, TimePoint now, Endings& ended);
  /// The connection is gone: fails what was sent on it, and abandons what came over it.
  void lose(std::string_view reason, Endings& ended);
  /// This peer is closing: cancels every outgoing call, and tells the other end how far it read.
  void say_goodbye(const Error& reason, Endings& ended);

  // Calling. Credit is taken first and the bytes follow, so that large ones are copied unlocked.

  /// Nothing when the function has no credit left. Throws if the message is past the limit.
  std::optional<CallId> begin_call(std::string_view function, std::uint64_t bytes,
                                   TimePoint deadline, std::shared_ptr<Call> call);
  /// Sends the call, or keeps a copy until it can. Does nothing if the call has ended since.
  void send_call(CallId id, Parcel& parcel, TimePoint now, Endings& ended);
  void cancel(CallId id, Endings& ended);
  /// Fails the calls that are due, and returns the next deadline. `trouble` is why there may be
  /// no connection.
  TimePoint expire(TimePoint now, std::string_view trouble, Endings& ended);

  // Serving.

  /// Takes a request frame and sets its message's schema. `abandoned` is set if the caller gives
  /// up, and must live until the answer.
  Arrival receive_request(Frame& frame, std::atomic<bool>& abandoned, TimePoint now);
  /// The error that a result of `bytes` deserves, if any.
  std::optional<Error> check_size(std::uint64_t bytes, bool has_run) const;
  void reply(Ticket ticket, Parcel& parcel);
  void fail(Ticket ticket, const Error& error);

  /// Takes any frame but a request. Like `receive_request`, it throws `ProtocolError`. After a
  /// goodbye, `lose` must follow.
  void receive(Frame& frame, TimePoint now, Endings& ended);

  std::size_t outgoing_calls() const { return outgoing_.size(); }
  /// Whether a call in either direction is still awaited.
  bool is_busy() const;

 private:
  struct Held {
    std::string schema;
    std::string body;
    std::vector<Cargo> blocks;
  };

  struct Route {
    Credit admitted;  // Sent or not: it bounds this end's memory.
    Credit sent;      // It bounds the other end's, whose window may turn out smaller.
    std::map<CallId, Held> backlog;
    bool ran_short = false;  // Of credit, since it was last idle.
  };
  using Routes = NameMap<Route>;

  struct Outgoing {
    std::shared_ptr<Call> call;  // Null once it has ended here. The credit waits for the answer.
    Routes::value_type* route;
    std::uint64_t bytes;
    TimePoint deadline;
    std::uint64_t sequence = 0;  // Zero until it is sent.
  };
  using OutgoingMap = std::unordered_map<CallId, Outgoing>;

  struct Incoming {
    NameMap<Credit>::value_type* credit;
    std::uint64_t bytes;
    std::atomic<bool>* abandoned;
    CallId call;
  };

  // All that lasts only as long as one connection.
  struct Wire {
    FrameSink* sink = nullptr;
    Limits limits;
    Sequencer sequencer;
    SchemaTable schemas_out;
    SchemaTable schemas_in;
    NameMap<Credit> credits_in;
    std::unordered_map<Ticket, Incoming> incoming;
    std::unordered_map<CallId, Ticket> tickets;
    bool heard_goodbye = false;
  };

  const Limits& limits() const { return wire_ ? wire_->limits : own_limits_; }
  std::uint64_t emit(FrameHeader header, std::string_view name, Parcel& parcel, bool more_soon);
  void emit_bare(FrameKind kind, CallId call);
  void transmit(OutgoingMap::iterator entry, Parcel& parcel, TimePoint now, Endings& ended);
  void send_backlog(TimePoint now, Endings& ended);
  void give_up(OutgoingMap::iterator entry, Error error, Endings& ended);
  void forget(OutgoingMap::iterator entry);
  void receive_answer(Frame& frame, TimePoint now, Endings& ended);
  void answer(Ticket ticket, FrameKind kind, Parcel& parcel);
  std::string describe(const Outgoing& outgoing) const;

  std::string peer_;
  Limits own_limits_;
  std::optional<Wire> wire_;
  Routes routes_;
  OutgoingMap outgoing_;
  std::size_t backlog_size_ = 0;
  CallId last_call_ = 0;
  Ticket last_ticket_ = 0;
};

}  // namespace oxcart::rpc
