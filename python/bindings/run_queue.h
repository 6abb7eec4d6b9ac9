#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "mailbox.h"
#include "oxcart/base/clock.h"

namespace oxcart::python {

/// Carries work from workers, which need no GIL for that, to an event loop.
///
/// A call that is still in its function's queue can be batched, passed or dropped. So a worker
/// waits until the loop has started what it was handed. While the loop starts calls quickly, the
/// worker runs a few ahead, which saves two wake-ups for each.
class RunQueue {
 public:
  /// It runs on the loop, with the GIL. It is destroyed without running if the queue has closed.
  using Work = std::function<void()>;

  enum class Wait : std::uint8_t { kNever, kIfFarAhead, kUntilStarted };

  /// Without the GIL.
  void push(Work work, Wait wait);

  // For the loop.

  /// Readable while there is work.
  int fileno() const { return mailbox_->fileno(); }
  /// Runs the work that is there, and returns a number for `note_started`.
  std::uint64_t deliver();
  /// The tasks that `deliver` made have taken their first steps.
  void note_started(std::uint64_t delivered);
  /// Any thread that holds the GIL may call it.
  void close();
  /// Closes the descriptor too, so the loop must have stopped watching it.
  void note_loop_ended();

 private:
  std::unique_ptr<Mailbox> mailbox_ = std::make_unique<Mailbox>();

  Mutex mutex_;
  ConditionVariable started_more_;
  std::vector<Work> waiting_ OXCART_GUARDED_BY(mutex_);
  std::uint64_t pushed_ OXCART_GUARDED_BY(mutex_) = 0;
  std::uint64_t started_ OXCART_GUARDED_BY(mutex_) = 0;
  std::uint64_t lead_ OXCART_GUARDED_BY(mutex_) = 1;  // How many may be waiting to start.
  TimePoint last_start_ OXCART_GUARDED_BY(mutex_);
  bool is_closed_ OXCART_GUARDED_BY(mutex_) = false;
};

}  // namespace oxcart::python
