#include "envs/channel_memory.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <memory>
#include <stdexcept>

namespace oxcart {
namespace {

constexpr std::size_t kMaxEnvs = 1 << 20;

// A lock would be a process's own.
static_assert(std::atomic<rpc::TimePoint>::is_always_lock_free);

template <typename T>
std::span<T> carve(char*& cursor, std::size_t count) {
  const std::span items(reinterpret_cast<T*>(cursor), count);
  cursor += items.size_bytes();
  return items;
}

template <typename T>
T& one_of(std::span<T> items, std::size_t index, std::string_view what) {
  if (index < items.size()) return items[index];
  throw std::invalid_argument(fmt::format("there is no {} {} among {}", what, index, items.size()));
}

}  // namespace

ChannelMemory::ChannelMemory(std::size_t envs, std::size_t workers, bool may_spin)
    : file_("oxcart-envs") {
  if (envs > kMaxEnvs || workers < 1 || workers > envs) {
    throw std::invalid_argument(
        fmt::format("a pool has 1 to {} envs, and 1 worker to one for each, not {} and {}",
                    kMaxEnvs, envs, workers));
  }
  const std::size_t size = lay_out({envs, workers});
  new (header_) Header{.counts = {envs, workers}, .may_spin = may_spin};
  std::uninitialized_default_construct(workers_.begin(), workers_.end());
  std::uninitialized_default_construct(slots_.begin(), slots_.end());
  allocate(size);
}

ChannelMemory::ChannelMemory(int fd) : file_(fd) {
  Counts counts{};
  file_.read(0, {reinterpret_cast<char*>(&counts), sizeof counts});
  lay_out(counts);
}

std::size_t ChannelMemory::lay_out(Counts counts) {
  const std::size_t size = sizeof(Header) + counts.workers * sizeof(WorkerState) +
                           counts.envs * (sizeof(Slot) + sizeof(std::size_t));
  char* cursor = file_.map(0, size).data();
  header_ = carve<Header>(cursor, 1).data();
  workers_ = carve<WorkerState>(cursor, counts.workers);
  slots_ = carve<Slot>(cursor, counts.envs);
  queues_ = carve<std::size_t>(cursor, counts.envs);
  return size;
}

std::uint64_t ChannelMemory::allocate(std::size_t bytes) {
  return header_->end.fetch_add(page_above(bytes));
}

ChannelMemory::Slot& ChannelMemory::slot(std::size_t env) const {
  return one_of(slots_, env, "env");
}

ChannelMemory::WorkerState& ChannelMemory::worker_state(std::size_t worker) const {
  return one_of(workers_, worker, "worker");
}

std::size_t ChannelMemory::first_env(std::size_t worker) const {
  return (worker * slots_.size() + workers_.size() - 1) / workers_.size();
}

std::size_t ChannelMemory::worker_of(std::size_t env) const {
  return env * workers_.size() / slots_.size();
}

std::size_t& ChannelMemory::queued(std::size_t worker, std::uint64_t nth) const {
  const std::size_t first = first_env(worker);
  return queues_[first + nth % (first_env(worker + 1) - first)];
}

void ChannelMemory::make_batch(std::size_t bytes) {
  if (!batch_.empty()) throw std::invalid_argument("the batch has been made already");
  if (bytes == 0) return;
  header_->batch_offset = allocate(bytes);
  batch_ = file_.map(header_->batch_offset, bytes);
  header_->batch_size = bytes;
}

std::span<char> ChannelMemory::batch() {
  const std::uint64_t size = header_->batch_size;
  if (batch_.size() != size) batch_ = file_.map(header_->batch_offset, size);
  return batch_;
}

void ChannelMemory::write_note(Slot& slot, std::string_view note) {
  if (note.size() <= slot.small_note.size()) {
    std::ranges::copy(note, slot.small_note.begin());
  } else {
    // Overflow areas at least double, so those that were left behind add up to less than the last.
    if (note.size() > slot.overflow_size) {
      const std::size_t size = std::bit_ceil(note.size());
      slot.overflow_offset = allocate(size);
      // A kill must not leave the new size on the old area.
      std::atomic_signal_fence(std::memory_order_release);
      slot.overflow_size = size;
    }
    file_.write(slot.overflow_offset, note);
  }
  slot.note_size = note.size();
}

std::string ChannelMemory::read_note(const Slot& slot) const {
  if (slot.note_size <= slot.small_note.size()) return {slot.small_note.data(), slot.note_size};
  std::string note(slot.note_size, '\0');
  file_.read(slot.overflow_offset, note);
  return note;
}

}  // namespace oxcart
