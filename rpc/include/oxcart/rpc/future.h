#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/message.h"

namespace oxcart::rpc {

class Link;
struct Call;

/// The caller's end of a call. The call ends by its deadline, in one reply or one error.
/// Copies refer to the same call, and any thread may use them.
class Future {
 public:
  Future(std::shared_ptr<Link> link, std::shared_ptr<Call> call)
      : link_(std::move(link)), call_(std::move(call)) {}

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

 private:
  std::shared_ptr<Link> link_;
  std::shared_ptr<Call> call_;
};

}  // namespace oxcart::rpc
