#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "oxcart/batching/tree.h"
#include "oxcart/rpc/future.h"

namespace oxcart {

class Function;

/// What a receiver accepts.
struct DecodeRules {
  std::size_t max_depth = kMaxDepth;
  std::size_t max_leaves = kAnyLeaves;
  bool allow_pickle = false;
};

/// A call in flight. Any thread may use it.
class Future {
 public:
  /// `local` is the function that was called, if it belongs to the calling peer.
  Future(rpc::Future call, DecodeRules rules, std::shared_ptr<const Function> local)
      : call_(std::move(call)), rules_(rules), local_(std::move(local)) {}

  bool done() const { return call_.done(); }
  /// Returns `done()`. Throws if only the calling thread could run the call.
  bool wait(rpc::TimePoint until = rpc::kNever, rpc::Interrupt interrupt = nullptr) const;
  bool cancel() const { return call_.cancel(); }
  bool cancelled() const {
    return done() && call_.error() != nullptr &&
           call_.error()->kind() == rpc::ErrorKind::kCancelled;
  }
  /// See `rpc::Future::on_done`.
  void on_done(std::function<void()> callback) const { call_.on_done(std::move(callback)); }

  /// Waits, and throws the call's error if it has one.
  Tree result() const;

 private:
  rpc::Future call_;
  DecodeRules rules_;
  std::shared_ptr<const Function> local_;
};

}  // namespace oxcart
