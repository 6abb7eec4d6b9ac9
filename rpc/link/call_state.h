#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "oxcart/base/future_state.h"
#include "oxcart/rpc/bound_link.h"
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/message.h"
#include "oxcart/rpc/observer.h"
#include "oxcart/rpc/signal.h"
#include "protocol/frame.h"

namespace oxcart::rpc {

class Destination;
class Resend;

/// The state behind a call's `Future`. A thread that waits for it reads the node's links.
class CallState : public FutureState {
 public:
  using Outcome = std::variant<Message, Error>;

  struct Observation {
    std::shared_ptr<CallObserver> observer;
    std::string function;
    TimePoint start;
  };

  // Not defaulted, or `make_shared` would zero all of it first.
  CallState() {}  // NOLINT(modernize-use-equals-default)

  bool wait(TimePoint until, Interrupt interrupt) final;
  bool cancel() final;
  void on_done(Callback callback) final;

  /// Ends the call, which went to `peer`. See `mark_done` for `due`.
  void finish(Outcome&& outcome, std::string_view peer, std::vector<Callback>& due);
  /// The call has gone to another destination, where it has another id.
  void move_to(std::shared_ptr<Destination> link, CallId new_id);
  /// Where the call is now, and its id there.
  std::pair<std::shared_ptr<Destination>, CallId> whereabouts();
  // See `Future` for these two.
  const Error* error() const { return std::get_if<Error>(&outcome_); }
  Message& reply() {
    if (const Error* failure = error()) throw Error(*failure);
    return std::get<Message>(outcome_);
  }

  // These four are set while the call is submitted, and never change.
  std::shared_ptr<Destination> destination;
  CallId id = 0;
  std::shared_ptr<SessionCalls> session;           ///< Null unless it is a call in a session.
  std::unique_ptr<const Observation> observation;  ///< Null unless the node had an observer.

  /// Null unless the call can still be sent again. It is dropped under `mutex_`, with the call's
  /// first item or its end.
  std::shared_ptr<Resend> resend;

  Signal signal;

 private:
  void end_in_session();

  Outcome outcome_;
  std::shared_ptr<Destination> moved_to_ OXCART_GUARDED_BY(mutex_);
  CallId moved_id_ OXCART_GUARDED_BY(mutex_) = 0;
};

}  // namespace oxcart::rpc
