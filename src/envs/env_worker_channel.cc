#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <stdexcept>

#include "envs/channel_memory.h"
#include "oxcart/env_channel.h"

namespace oxcart {

using State = ChannelMemory::State;

namespace {

// Linux lets a thread that wakes take the core at once only from one with a longer time slice.
// Otherwise, with a worker on each core, the policy would wait until the workers ran out of steps.
// Before Linux 6.12 this does nothing.
void ask_for_long_time_slices() {
  struct {  // The kernel's `sched_attr`, which older C libraries lack.
    std::uint32_t size, policy;
    std::uint64_t flags;
    std::int32_t nice;
    std::uint32_t priority;
    std::uint64_t runtime, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof(attributes), 0) != 0) return;
  if (attributes.policy != SCHED_OTHER) return;
  attributes.runtime = 20'000'000;  // Nanoseconds.
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

}  // namespace

EnvWorkerChannel::EnvWorkerChannel(int fd, std::size_t worker)
    : memory_(std::make_shared<ChannelMemory>(fd)), worker_(worker) {
  memory_->worker_state(worker);
  ask_for_long_time_slices();
}

std::span<char> EnvWorkerChannel::batch() { return memory_->batch(); }

EnvWorkerChannel::Command EnvWorkerChannel::next() {
  if (current_) throw std::logic_error("the last command has not been answered");
  ChannelMemory::WorkerState& own = memory_->worker_state(worker_);
  if (own.commands.count() == commands_taken_) {
    if (memory_->may_spin()) own.commands.spin(commands_taken_ + 1, rpc::kNever, yields_);
    own.commands.wait(commands_taken_ + 1, rpc::kNever);
  }
  if (const int core = sched_getcpu(); core != own.core) own.core = core;
  const std::size_t env = memory_->queued(worker_, commands_taken_++);
  ChannelMemory::Slot& slot = memory_->slot(env);
  current_ = env;
  restart_clock();
  slot.state.store(State::kStarted, std::memory_order_release);
  return {env, memory_->read_note(slot)};
}

void EnvWorkerChannel::answer(std::string_view note) { finish(false, note); }

void EnvWorkerChannel::fail(std::string_view note) { finish(true, note); }

void EnvWorkerChannel::finish(bool has_failed, std::string_view note) {
  if (!current_) throw std::logic_error("there is no command to answer");
  ChannelMemory::Slot& slot = memory_->slot(*current_);
  memory_->write_note(slot, note);
  current_.reset();
  const rpc::TimePoint now = rpc::Clock::now();
  memory_->worker_state(worker_).active_at.store(now, std::memory_order_relaxed);
  slot.since.store(now, std::memory_order_relaxed);
  slot.state.store(has_failed ? State::kFailed : State::kAnswered, std::memory_order_release);
  // A failure counts for all, and so reaches whatever count the pool waits for.
  memory_->answers().raise(has_failed ? memory_->slots().size() : 1);
}

void EnvWorkerChannel::stop_clock() { memory_->worker_state(worker_).active_at = rpc::kNever; }

void EnvWorkerChannel::restart_clock() {
  memory_->worker_state(worker_).active_at.store(rpc::Clock::now(), std::memory_order_relaxed);
}

}  // namespace oxcart
