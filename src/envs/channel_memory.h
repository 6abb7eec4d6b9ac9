#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "envs/shared_counter.h"
#include "oxcart/base/shared_file.h"
#include "oxcart/rpc/clock.h"

namespace oxcart {

/// The layout of an `EnvChannel`'s file: a header, workers, slots and queues. After those come the
/// batch and the notes that have outgrown their slots, in the order that they were needed.
class ChannelMemory {
 public:
  /// The pool owns a slot's note while it is idle, answered or failed. Otherwise the worker does.
  enum class State : std::uint32_t { kIdle, kSent, kStarted, kAnswered, kFailed };

  struct alignas(64) Slot {
    std::atomic<State> state{State::kIdle};
    std::atomic<rpc::TimePoint> since;  ///< When it was sent its command, or answered.
    std::uint64_t note_size = 0;
    std::uint64_t overflow_offset = 0;
    std::uint64_t overflow_size = 0;
    std::array<char, 984> small_note{};
  };

  struct WorkerState {
    alignas(64) SharedCounter commands;  ///< How many envs have been put in the worker's queue.
    /// `kNever` while its clock is stopped, as it is until its first command.
    alignas(64) std::atomic<rpc::TimePoint> active_at{rpc::kNever};
    alignas(64) std::atomic<int> core{-1};  ///< Where it began its last command, if that is known.
  };

  ChannelMemory(std::size_t envs, std::size_t workers, bool may_spin);
  explicit ChannelMemory(int fd);

  int fd() const { return file_.fd(); }
  bool may_spin() const { return header_->may_spin; }
  SharedCounter& answers() const { return header_->answers; }
  std::span<WorkerState> workers() const { return workers_; }
  std::span<Slot> slots() const { return slots_; }
  /// These two throw `std::invalid_argument`.
  Slot& slot(std::size_t env) const;
  WorkerState& worker_state(std::size_t worker) const;

  std::size_t first_env(std::size_t worker) const;
  std::size_t worker_of(std::size_t env) const;
  /// Where a worker's nth command names its env. An env has one command at most, so none is
  /// overwritten.
  std::size_t& queued(std::size_t worker, std::uint64_t nth) const;

  void make_batch(std::size_t bytes);
  std::span<char> batch();

  void write_note(Slot& slot, std::string_view note);
  std::string read_note(const Slot& slot) const;

 private:
  struct Counts {
    std::size_t envs;
    std::size_t workers;
  };

  struct Header {
    Counts counts;
    bool may_spin;
    std::atomic<std::uint64_t> end{0};
    std::uint64_t batch_offset = 0;
    std::atomic<std::uint64_t> batch_size{0};
    alignas(64) SharedCounter answers{};
  };

  /// Returns the size of what it has mapped.
  std::size_t lay_out(Counts counts);
  std::uint64_t allocate(std::size_t bytes);

  SharedFile file_;
  Header* header_ = nullptr;
  std::span<WorkerState> workers_;
  std::span<Slot> slots_;
  std::span<std::size_t> queues_;
  std::span<char> batch_;
};

}  // namespace oxcart
