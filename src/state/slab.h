#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "oxcart/base/mutex.h"
#include "oxcart/batching/buffer_pool.h"
#include "oxcart/tree/detail/accelerator.h"

namespace oxcart {

/// One array of a state, with a row for each slot. It grows by pages, which never move, so threads
/// may use different slots at once. No lock may be held, since a GPU's work takes the GIL.
class Slab {
 public:
  /// Stands for the initial row, in `gather`, and for a row to leave out, in `scatter`.
  static constexpr std::int64_t kNoSlot = -1;

  /// `initial` is on the device where the rows are kept. A batch has its rows on `dim`. With no
  /// `dim`, it is one row as it is.
  Slab(Array initial, std::optional<std::int64_t> dim);

  /// An array with the dtype and the sizes of a batch, and no memory.
  Array batch_like(std::int64_t rows) const;
  /// Makes room for the slots, so that `scatter` needs no memory.
  void reserve(std::span<const std::int64_t> slots);
  Array gather(std::span<const std::int64_t> slots, BufferPool& buffers);
  /// `batch` is like `batch_like`, with a row for each of `slots` at least.
  void scatter(const Array& batch, std::span<const std::int64_t> slots);

 private:
  enum class Direction : std::uint8_t { kGather, kScatter };

  void copy(const Array& batch, std::span<const std::int64_t> slots, Direction direction);
  std::vector<char*> addresses(std::span<const std::int64_t> slots);
  std::vector<std::shared_ptr<Event>> follow_earlier_copies();
  void note_copy(std::span<const std::shared_ptr<Event>> earlier);

  const Array initial_;
  const std::optional<std::int64_t> dim_;
  const std::int64_t row_bytes_;
  const std::int64_t page_rows_;

  Mutex mutex_;
  std::vector<Buffer> pages_ OXCART_GUARDED_BY(mutex_);
  // On a GPU: the latest copies, which may be on other threads' streams.
  std::vector<std::shared_ptr<Event>> copies_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart
