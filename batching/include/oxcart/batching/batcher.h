#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "oxcart/base/mutex.h"
#include "oxcart/batching/rules.h"
#include "oxcart/tree/detail/accelerator.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

class BatchBuilder;
class BufferPool;
class Extents;
class PaddedRows;
class Uploader;
struct Join;
struct LeafRule;
struct Transfer;

struct BatcherOptions {
  std::int64_t size = 1;
  std::int64_t dim = 0;
  ValueRules values{};
  /// Adding waits while so many finished batches are unread.
  std::optional<std::size_t> capacity{};
  PadRules pad{};
  /// Where the batches are. Items may be anywhere.
  ArrayDevice device{kCpu};
  /// Caps a batch's rows times the padded positions of a row of any one leaf.
  std::optional<std::int64_t> max_cost{};
};

/// Joins trees into batches of one size. A padded batch ends early rather than pass `max_cost` or,
/// with none, be mostly padding. Any number of threads may add and get.
class Batcher {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;

  /// Throws `std::invalid_argument`.
  explicit Batcher(BatcherOptions options);
  Batcher(const Batcher&) = delete;
  Batcher& operator=(const Batcher&) = delete;
  ~Batcher();

  const BatcherOptions& options() const { return options_; }

  /// Copies `item` in, and returns false if `until` passed before there was room for it. Throws
  /// `BatchError`, and changes nothing, if it does not fit or the batcher is closed.
  bool add(const Tree& item, JoinMode mode, TimePoint until = TimePoint::max());
  void stack(const Tree& item) { add(item, JoinMode::kStack); }
  void cat(const Tree& item) { add(item, JoinMode::kCat); }
  /// Returns whether `add` could go ahead at that moment.
  bool wait_for_room(TimePoint until);

  /// The oldest finished batch. Nothing if `until` passes first, or once `exhausted()`. One on a
  /// GPU is ready for work on the calling thread's current stream.
  std::optional<Tree> get(TimePoint until = TimePoint::max());

  /// Finishes a partial batch, if there is one.
  void flush();
  /// Refuses further items, and wakes all who wait. It finishes a partial batch, or with
  /// `drop_last` discards it.
  void close(bool drop_last = false);

  /// The finished batches that are unread.
  std::size_t size() const;
  bool empty() const { return size() == 0; }
  /// Closed and empty.
  bool exhausted() const;

  /// Runs `callback` once `get` would not have to wait, which may be now. It runs with no lock
  /// held, and must neither block nor throw. Returns a number for `remove_callback`.
  std::uint64_t when_ready(std::function<void()> callback);
  /// Gives up a wait. It does nothing if the callback has run, or is about to.
  void remove_callback(std::uint64_t number);

 private:
  bool add_as_it_is(const Tree& item, JoinMode mode, std::span<const LeafRule> rules,
                    TimePoint until);
  std::vector<LeafRule> rules_for(const Tree& item) const;
  bool await_room(Lock<>& lock, TimePoint until) OXCART_REQUIRES(mutex_);
  bool await_writer(Lock<>& lock) OXCART_REQUIRES(mutex_);
  template <typename Work>
  void write(Lock<>& lock, const Work& work) OXCART_REQUIRES(mutex_);
  void follow_last_write() const OXCART_REQUIRES(mutex_);
  void copy_in(const Tree& item, Join join, std::int64_t rows, const Extents& extents)
      OXCART_REQUIRES(mutex_);
  std::int64_t rows_that_fit(std::int64_t rows, const Extents& extents) const
      OXCART_REQUIRES(mutex_);
  void finish_batch() OXCART_REQUIRES(mutex_);
  void end_open_batch(bool drop) OXCART_REQUIRES(mutex_);
  /// Releases the lock, and then wakes all who wait for a batch.
  void announce(Lock<>& lock) OXCART_REQUIRES(mutex_);

  const BatcherOptions options_;
  const std::unique_ptr<Uploader> uploader_;  // Null for the CPU.
  const std::unique_ptr<BufferPool> host_buffers_;

  mutable Mutex mutex_;
  ConditionVariable has_batch_;
  ConditionVariable room_made_;
  // Python's accelerator takes the GIL, and may run a signal handler. So with a GPU the writer
  // releases the lock, and has the next four members to itself until it is done.
  std::optional<std::thread::id> writer_ OXCART_GUARDED_BY(mutex_);
  std::unique_ptr<BatchBuilder> open_ OXCART_GUARDED_BY(mutex_);
  // It is kept up only if the open batch is padded.
  const std::unique_ptr<PaddedRows> open_rows_ OXCART_PT_GUARDED_BY(mutex_);
  // The latest write to the open batch's columns on the device.
  std::shared_ptr<Event> last_write_ OXCART_GUARDED_BY(mutex_);
  std::list<Transfer> written_ OXCART_GUARDED_BY(mutex_);  // Finished during this write.

  std::list<Transfer> finished_ OXCART_GUARDED_BY(mutex_);
  std::map<std::uint64_t, std::function<void()>> callbacks_ OXCART_GUARDED_BY(mutex_);
  std::uint64_t next_callback_ OXCART_GUARDED_BY(mutex_) = 0;
  bool uses_gpu_ OXCART_GUARDED_BY(mutex_);  // For its batches, or for any item so far.
  std::optional<bool> drops_last_ OXCART_GUARDED_BY(mutex_);  // Set once `close` has been called.
  bool closed_ OXCART_GUARDED_BY(mutex_) = false;
};

}  // namespace oxcart

#ifdef OXCART_LIBTORCH
#include "oxcart/libtorch/install_batching.h"
#endif
