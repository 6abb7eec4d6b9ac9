#pragma once

#include <cstddef>
#include <deque>

#include "oxcart/base/function_ref.h"
#include "oxcart/base/serial_executor.h"
#include "oxcart/rpc/clock.h"

namespace oxcart::rpc {

/// Threads that help to read the links that have input in one pass. They start when they are first
/// needed, and sleep between passes. One thread uses this at a time.
class ReaderPool {
 public:
  /// See `NodeOptions::readers`.
  explicit ReaderPool(std::size_t readers);

  bool can_help() const { return most_helpers_ > 0; }
  /// Calls `read` once for each index below `count`, here or on a helper, and returns when all
  /// those calls have. `read` must not throw.
  void for_each(std::size_t count, FunctionRef<void(std::size_t)> read);
  /// Ends the threads.
  void clear() { helpers_.clear(); }

 private:
  const std::size_t most_helpers_;
  const bool follows_load_;
  Duration last_read_{};  // What one link took in the last pass that read several.
  std::deque<SerialExecutor> helpers_;
};

}  // namespace oxcart::rpc
