#include "state/slab.h"

#include <algorithm>
#include <utility>

#include "oxcart/batching/copy_plan.h"

namespace oxcart {
namespace {

constexpr std::int64_t kPageBytes = 256 << 10;
constexpr std::int64_t kMostPageRows = 1024;

}  // namespace

Slab::Slab(Array initial, std::optional<std::int64_t> dim)
    : initial_(std::move(initial)),
      dim_(dim),
      row_bytes_(static_cast<std::int64_t>(initial_.nbytes())),
      page_rows_(std::clamp<std::int64_t>(kPageBytes / std::max<std::int64_t>(row_bytes_, 1), 1,
                                          kMostPageRows)) {
  if (!initial_.device.is_cpu()) note_copy({});
}

Array Slab::batch_like(std::int64_t rows) const {
  Shape sizes = initial_.sizes;
  if (dim_) sizes.insert(sizes.begin() + *dim_, rows);
  const bool is_scalar = initial_.kind == ArrayKind::kNumpyScalar;
  return Array::over(is_scalar && dim_ ? ArrayKind::kNumpy : initial_.kind, initial_.dtype, sizes,
                     nullptr);
}

void Slab::reserve(std::span<const std::int64_t> slots) {
  if (slots.empty() || row_bytes_ == 0) return;
  const std::int64_t last_page = std::ranges::max(slots) / page_rows_;
  Lock lock(mutex_);
  while (std::ssize(pages_) <= last_page) {
    lock.unlock();
    Buffer page = Array::empty(ArrayKind::kTensor, DType::of(ElementType::kUInt8),
                               {page_rows_ * row_bytes_}, initial_.device)
                      .buffer;
    // Its memory may have come from work that this thread's stream has yet to finish.
    if (!initial_.device.is_cpu()) note_copy({});
    lock.lock();
    pages_.push_back(std::move(page));
  }
}

Array Slab::gather(std::span<const std::int64_t> slots, BufferPool& buffers) {
  const Array like = batch_like(std::ssize(slots));
  Array batch = buffers.allocate(like.kind, like.dtype, like.sizes, initial_.device);
  copy(batch, slots, Direction::kGather);
  return batch;
}

void Slab::scatter(const Array& batch, std::span<const std::int64_t> slots) {
  if (row_bytes_ == 0) return;
  if (batch.device != initial_.device) return scatter(batch.to(initial_.device), slots);
  if (!batch.device.is_cpu() && batch.buffer) {
    Accelerator::get().use_on_current_stream({&batch, 1}, batch.device);
  }
  copy(batch, slots, Direction::kScatter);
}

void Slab::copy(const Array& batch, std::span<const std::int64_t> slots, Direction direction) {
  if (row_bytes_ == 0) return;
  const ArrayDevice device = initial_.device;
  const Array row = dim_ ? batch.select(*dim_, 0) : batch;
  const std::int64_t row_stride = dim_ ? batch.strides[*dim_] : 0;
  const bool is_dense = row.is_contiguous();
  const bool gathers = direction == Direction::kGather;
  const ShapeView target_strides = gathers ? row.strides : initial_.strides;
  const ShapeView source_strides = gathers ? initial_.strides : row.strides;
  const std::vector<char*> kept = addresses(slots);

  CopyPlan plan;
  if (is_dense && device.is_cpu()) plan.expect_runs(slots.size(), std::ssize(slots) * row_bytes_);
  for (std::int64_t i = 0; i < std::ssize(slots); ++i) {
    if (!gathers && slots[i] == kNoSlot) continue;
    char* const in_batch = row.data + i * row_stride;
    char* const target = gathers ? in_batch : kept[i];
    const char* const source = gathers ? kept[i] : in_batch;
    if (is_dense) {
      plan.add_run(device, target, source, row_bytes_);
    } else {
      plan.add({target, target_strides, row.sizes, row.dtype.itemsize, device}, source,
               source_strides);
    }
  }
  if (device.is_cpu()) return plan.run();
  const std::vector<std::shared_ptr<Event>> earlier = follow_earlier_copies();
  plan.run();
  note_copy(earlier);
}

std::vector<char*> Slab::addresses(std::span<const std::int64_t> slots) {
  std::vector<char*> found;
  found.reserve(slots.size());
  const Lock lock(mutex_);
  for (const std::int64_t slot : slots) {
    found.push_back(slot == kNoSlot
                        ? initial_.data
                        : pages_[slot / page_rows_].data() + slot % page_rows_ * row_bytes_);
  }
  return found;
}

std::vector<std::shared_ptr<Event>> Slab::follow_earlier_copies() {
  Lock lock(mutex_);
  std::vector<std::shared_ptr<Event>> earlier = copies_;
  lock.unlock();
  for (const auto& event : earlier) event->hold_current_stream();
  return earlier;
}

// The new event stands for the earlier ones, since its stream has waited for them.
void Slab::note_copy(std::span<const std::shared_ptr<Event>> earlier) {
  std::shared_ptr<Event> event = Accelerator::get().record(initial_.device);
  const Lock lock(mutex_);
  for (const auto& passed : earlier) std::erase(copies_, passed);
  copies_.push_back(std::move(event));
}

}  // namespace oxcart
