#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "oxcart/base/mutex.h"
#include "oxcart/replay.h"
#include "oxcart/rpc/error.h"
#include "replay/row_store.h"

namespace oxcart {

/// What a replay and the functions that serve it share. Its `try_` methods never wait for another
/// call, so a thread can wait for them with `wait`, and a server with `watch`.
class ReplayTable {
 public:
  /// The two sides of the rate limiter.
  enum Side : std::uint8_t { kAdd, kSample };

  /// Rows that have been checked.
  struct Insertion {
    Tree rows;
    std::int64_t count = 0;
    std::vector<double>
        masses{};  ///< Row by row. With no priority, they are factors of the highest.
    bool has_priority = false;
  };

  /// Throws `std::invalid_argument`.
  explicit ReplayTable(const ReplayOptions& options);

  /// The first rows that pass fix the layout.
  Insertion check_add(ReplayArgument rows, ReplayArgument priority);
  bool try_add(const Insertion& insertion);
  static void check_sample(std::int64_t n, double beta);
  /// Throws before it allocates more than `max_bytes`.
  std::optional<Sample<>> try_sample(std::int64_t n, double beta, AllocateArray allocate,
                                     std::uint64_t max_bytes);
  std::int64_t update(ReplayArgument ids, ReplayArgument priorities);

  /// From the first such call on, ids start from a random number. So a replay ignores the ids that
  /// another shard gave out, or its own predecessor before a restart.
  void identify();

  // These never wait for a copy, so they may be called under any lock.

  ReplayStats stats() const;
  /// Whether that side's `try_` method is worth calling.
  bool is_open(Side side) const;
  rpc::Error timeout_error(Side side) const;
  /// `wake` runs under a lock whenever a side opens, until it is replaced with null.
  void watch(const void* key, std::function<void()> wake);

  /// Until the side is open. Throws `timeout_error`.
  void wait(Side side, Deadline deadline);

 private:
  friend class ReplayFile;

  // As they are in a saved file.
  struct Counters {
    std::int64_t rows = 0;  // Ever added, like the rest.
    std::int64_t inserted = 0;
    std::int64_t sampled = 0;
    std::int64_t updated = 0;
    std::int64_t ignored = 0;
    std::int64_t first_id = 0;
    std::uint64_t generator = 0;
    double highest_mass = 0;
  };

  // What threads see that cannot wait for `mutex_`.
  struct Status {
    ReplayStats stats;
    RowStore* store = nullptr;
    std::array<bool, 2> is_open{true, false};  // By `Side`.
  };

  Status status() const;
  std::vector<double> masses_of(std::vector<double> priorities) const;
  std::vector<double> item_masses(const RowLayout& layout, const Insertion& insertion,
                                  ReplayArgument priority) const;
  std::int64_t oldest_row() const OXCART_REQUIRES(mutex_);
  bool may_go(Side side) const OXCART_REQUIRES(mutex_);
  void publish() OXCART_REQUIRES(mutex_);

  const ReplayOptions options_;

  mutable Mutex mutex_;
  std::unique_ptr<RowStore> store_ OXCART_GUARDED_BY(mutex_);  // It is set once.
  Counters counters_ OXCART_GUARDED_BY(mutex_);
  bool is_identified_ OXCART_GUARDED_BY(mutex_) = false;
  // For each save in progress, the oldest row that it has yet to write. That must not be evicted.
  std::list<std::int64_t> unsaved_rows_ OXCART_GUARDED_BY(mutex_);
  bool is_held_by_save_ OXCART_GUARDED_BY(mutex_) = false;

  mutable Mutex status_mutex_;  // It is taken after `mutex_`.
  ConditionVariable opened_;
  Status status_ OXCART_GUARDED_BY(status_mutex_);
  std::map<const void*, std::function<void()>> watchers_ OXCART_GUARDED_BY(status_mutex_);
};

}  // namespace oxcart
