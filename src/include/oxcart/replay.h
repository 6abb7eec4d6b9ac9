#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "oxcart/deadline.h"
#include "oxcart/stats.h"
#include "oxcart/tree/convert.h"

namespace oxcart {

class ReplayTable;
class Uploader;
class BufferPool;

struct ReplayOptions {
  /// In rows or, with a window, in steps.
  std::int64_t capacity = 0;
  /// With it, `add` takes unrolls, and an item is so many consecutive steps of one row.
  std::optional<std::int64_t> window{};
  double alpha = 0;
  std::int64_t min_size = 1;
  std::optional<double> samples_per_insert{};
  std::optional<std::uint64_t> seed{};
  /// Of the samples that are drawn in this process. The rows are always on the host.
  ArrayDevice device{kCpu};
};

/// It is also the type of a served replay's reply to `sample`.
template <typename T = Tree>
struct Sample {
  T data;
  Array ids;      ///< int64, on the host.
  Array weights;  ///< float32.
  OXCART_FIELDS(data, ids, weights)
};

/// Keeps the newest rows, and draws them in proportion to `priority ** alpha`. Copies refer to the
/// same replay, and any number of threads may use it.
///
/// Rows that do not match the stored ones throw `BatchError`, other bad arguments
/// `std::invalid_argument`, and a deadline that passes `Error`. None of those changes anything.
class Replay {
 public:
  explicit Replay(const ReplayOptions& options);
  /// Throws `std::invalid_argument` for a file that is damaged, and `std::system_error`.
  static Replay load(const std::string& path, ArrayDevice device = kCpu,
                     Interrupt interrupt = nullptr);

  /// `priority` is a number, or an array or a range of them. With none, new items get the highest
  /// so far. It waits while it is ahead of `samples_per_insert`.
  template <typename T, typename Priority = std::nullopt_t>
  void add(const T& rows, const Priority& priority = std::nullopt, Deadline deadline = {}) {
    add(to_tree(rows), to_tree(priority), deadline);
  }
  void add(const Tree& rows, const Tree& priority, Deadline deadline = {});

  /// It waits for `min_size`, and while it is ahead of `samples_per_insert`.
  template <typename T = Tree>
  Sample<T> sample(std::int64_t n, double beta = 1, Deadline deadline = {}) {
    Sample<> drawn = sample_tree(n, beta, deadline);
    if constexpr (std::same_as<T, Tree>) {
      return drawn;
    } else {
      return {from_tree<T>(drawn.data), std::move(drawn.ids), std::move(drawn.weights)};
    }
  }

  /// Returns how many of the ids were of items that it holds. It ignores the others.
  template <typename Ids, typename Priorities>
  std::int64_t update(const Ids& ids, const Priorities& priorities) {
    return update(to_tree(ids), to_tree(priorities));
  }
  std::int64_t update(const Tree& ids, const Tree& priorities);

  /// The items that can be drawn.
  std::int64_t size() const { return stats().size; }
  ReplayStats stats() const;

  /// Replaces the file in one step. Other threads go on meanwhile. Throws `std::system_error`.
  void save(const std::string& path, Interrupt interrupt = nullptr) const;

 private:
  friend class Peer;

  Replay(std::shared_ptr<ReplayTable> table, ArrayDevice device);
  Sample<> sample_tree(std::int64_t n, double beta, Deadline deadline);

  std::shared_ptr<ReplayTable> table_;
  std::shared_ptr<Uploader> uploader_;  // Null for the CPU.
  std::shared_ptr<BufferPool> buffers_;
};

}  // namespace oxcart

#ifdef OXCART_LIBTORCH
#include "oxcart/libtorch/install_batching.h"
#endif
