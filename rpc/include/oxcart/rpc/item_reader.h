#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <utility>

#include "oxcart/rpc/future.h"

namespace oxcart::rpc {

class StreamingCall;

/// The caller's end of a streaming call. Its items come once each and in order, and the server
/// sends more only as they are taken. Copies refer to the same call, and any thread may use them.
class ItemReader {
 public:
  explicit ItemReader(std::shared_ptr<StreamingCall> call) : call_(std::move(call)) {}

  /// Whether an item is waiting, or the call has ended.
  bool is_ready() const;
  /// The next item, if it has come. If there is none although the call had ended, none will come.
  std::optional<Message> take() const;

  // The call's timeout runs from the start of one of these two until the next item.

  /// Reads the node's links until it `is_ready`.
  void wait(Interrupt interrupt = nullptr) const;
  /// Runs `callback` once, when it `is_ready` or at `stop_waiting`. It must not block or throw.
  void on_ready(std::function<void()> callback) const;
  /// Stops the timeout, for a reader that has given up its wait. Other waiters wake, and wait anew.
  void stop_waiting() const;

  /// It ends after the last item.
  Future call() const;
  /// Cancels the call, and drops the items that have not been taken.
  void close() const;

 private:
  std::shared_ptr<StreamingCall> call_;
};

}  // namespace oxcart::rpc
