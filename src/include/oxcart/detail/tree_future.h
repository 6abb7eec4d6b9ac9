#pragma once

#include <functional>
#include <memory>
#include <string_view>
#include <utility>

#include "oxcart/rpc/future.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

class ErrorLog;
class Function;
class Promise;

/// What a receiver accepts.
struct DecodeRules {
  std::size_t max_depth = kMaxDepth;
  std::size_t max_leaves = kAnyLeaves;
  bool allow_pickle = false;
};

/// A call in flight, or the work of a group or a coroutine. Any thread may use it.
class TreeFuture {
 public:
  /// `local` is the function that was called, if it belongs to the calling peer. The call's error
  /// goes to `log` if no copy of this future is ever asked for its result.
  TreeFuture(rpc::Future call, DecodeRules rules, std::shared_ptr<const Function> local,
             std::string_view function, std::shared_ptr<ErrorLog> log);
  explicit TreeFuture(std::shared_ptr<Promise> promise) : promise_(std::move(promise)) {}

  bool done() const;
  /// Returns `done()`. Throws if only the calling thread could run the call.
  bool wait(rpc::TimePoint until = rpc::kNever, rpc::Interrupt interrupt = nullptr) const;
  /// The work of a group cannot be cancelled, since the other members count on it.
  bool cancel() const;
  bool cancelled() const;
  /// See `rpc::Future::on_done`.
  void on_done(std::function<void()> callback) const;

  /// Waits, and throws the call's error if it has one.
  Tree result() const;

 private:
  struct Call;

  std::shared_ptr<Call> call_;
  std::shared_ptr<Promise> promise_;  // If there is no call.
};

}  // namespace oxcart
