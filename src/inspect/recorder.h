#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <string>

#include "inspect/records.h"
#include "oxcart/base/mutex.h"
#include "oxcart/rpc/observer.h"

namespace oxcart {

/// Keeps a peer's newest records while it is traced. Any thread may use it, with any lock held.
class Recorder final : public rpc::CallObserver {
 public:
  bool is_on() const { return is_on_.load(std::memory_order_relaxed); }

  /// Forgets earlier records.
  void start(std::size_t max_bytes);
  /// Returns whether records have been dropped to make room.
  bool stop();
  /// Gives up the oldest records: about `bytes` of them, and none only if none are left.
  std::string take(std::size_t bytes);
  /// Stops, and frees the records.
  void clear();

  /// Gives the job its number and time, and returns the number, which is never 0.
  std::uint64_t add_job(JobRecord job);
  void add_phase(std::uint64_t job, Phase phase, const rpc::Error* error);
  void on_ended(const rpc::EndedCall& call) override;

 private:
  template <typename Encode>
  void add(const Encode& encode);
  void append(std::string_view record);

  std::atomic<bool> is_on_{false};
  std::atomic<std::uint64_t> last_job_{0};

  Mutex mutex_;
  std::deque<std::string> pages_ OXCART_GUARDED_BY(mutex_);  // Each holds whole records.
  std::size_t bytes_ OXCART_GUARDED_BY(mutex_) = 0;
  std::size_t max_bytes_ OXCART_GUARDED_BY(mutex_) = 0;
  bool has_dropped_ OXCART_GUARDED_BY(mutex_) = false;
};

}  // namespace oxcart
