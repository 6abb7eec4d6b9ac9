#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/message.h"

namespace oxcart {
class FutureState;
}

namespace oxcart::rpc {

class CallState;

/// The caller's end of a call. The call ends by its deadline, in one reply or one error.
/// Copies refer to the same call, and any thread may use them.
class Future {
 public:
  explicit Future(std::shared_ptr<CallState> call) : call_(std::move(call)) {}

  bool operator==(const Future& other) const { return call_ == other.call_; }

  bool done() const;
  /// Reads the node's links until the call ends or `until` passes. Returns `done()`.
  bool wait(TimePoint until = kNever, Interrupt interrupt = nullptr) const;
  /// Ends the call with `kCancelled`. Returns false if it had ended already.
  bool cancel() const;
  /// Runs `callback` when the call ends, on whichever thread sees that, or now if it has ended.
  /// The callback must neither block nor throw.
  void on_done(std::function<void()> callback) const;

  /// Null when the call succeeded. Needs `done()`.
  const Error* error() const;
  /// Throws the call's error, if it has one. Needs `done()`.
  Message& reply() const;

  /// For the futures that are built on this one. It lives as long as any copy.
  FutureState& state() const;

 private:
  friend class BoundLink;

  std::shared_ptr<CallState> call_;
};

}  // namespace oxcart::rpc
