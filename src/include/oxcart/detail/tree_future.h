#pragma once

#include <functional>
#include <memory>
#include <string_view>

#include "oxcart/deadline.h"
#include "oxcart/rpc/future.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

class ErrorLog;
class Promise;

/// What a receiver accepts.
struct DecodeRules {
  std::size_t max_depth = kMaxDepth;
  std::size_t max_leaves = kAnyLeaves;
  bool allow_pickle = false;
};

/// A handle on a `FutureState` whose result is a tree: that of a call in flight, or of the work of
/// a group or a coroutine. `Future<T>` and Python's `Future` only add their language's types and
/// threads to it. Copies refer to the same state, and any thread may use them.
class TreeFuture {
 public:
  /// `check_can_wait` may be null. Otherwise it throws on a thread where a wait would deadlock. The
  /// call's error goes to `log` if no copy of this future is ever asked for its result.
  TreeFuture(rpc::Future call, DecodeRules rules, std::function<void()> check_can_wait,
             std::string_view function, std::shared_ptr<ErrorLog> log);
  explicit TreeFuture(std::shared_ptr<Promise> promise);

  bool done() const;
  /// Returns `done()`. Throws if only the calling thread could end it.
  bool wait(TimePoint until = kNever, Interrupt interrupt = nullptr) const;
  /// Returns false if it has ended. The work of a group or a coroutine cannot be cancelled.
  bool cancel() const;
  bool cancelled() const;
  /// Null unless it is a call that has ended in an error. Unlike `result`, it leaves that unread.
  const rpc::Error* call_error() const;
  /// See `rpc::Future::on_done`.
  void on_done(std::function<void()> callback) const;

  /// Waits, and throws the error that it ends with, or a `kTimeout` if `until` passes first.
  Tree result(Deadline until = {}) const;

 private:
  struct ReplyReader;

  std::shared_ptr<FutureState> state_;
  ReplyReader* reader_ =
      nullptr;  // For a call, and `state_` owns it. Otherwise that is a `Promise`.
};

}  // namespace oxcart
