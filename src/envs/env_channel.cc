#include "oxcart/env_channel.h"

#include <fmt/format.h>
#include <sched.h>

#include <algorithm>
#include <bitset>
#include <stdexcept>

#include "envs/channel_memory.h"

namespace oxcart {
namespace {

using Slot = ChannelMemory::Slot;
using State = ChannelMemory::State;

bool is_owed(State state) { return state == State::kSent || state == State::kStarted; }

template <typename Test>
std::vector<std::size_t> envs_where(std::span<const Slot> slots, Test test) {
  std::vector<std::size_t> envs;
  for (std::size_t env = 0; env < slots.size(); ++env) {
    if (test(slots[env].state.load())) envs.push_back(env);
  }
  return envs;
}

void check_distinct(std::span<const std::size_t> envs) {
  std::vector sorted(envs.begin(), envs.end());
  std::ranges::sort(sorted);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
    throw std::invalid_argument(fmt::format("env {} is named twice", *twice));
  }
}

bool any_share_a_core(std::span<const ChannelMemory::WorkerState> workers) {
  std::bitset<CPU_SETSIZE> taken;
  for (const ChannelMemory::WorkerState& worker : workers) {
    const int core = worker.core;
    if (core < 0) continue;
    if (taken[core % taken.size()]) return true;
    taken.set(core % taken.size());
  }
  return false;
}

}  // namespace

EnvChannel::EnvChannel(std::size_t envs, std::size_t workers, bool may_spin)
    : memory_(std::make_shared<ChannelMemory>(envs, workers, may_spin)) {}

int EnvChannel::fd() const { return memory_->fd(); }

std::pair<std::size_t, std::size_t> EnvChannel::envs_of(std::size_t worker) const {
  memory_->worker_state(worker);
  return {memory_->first_env(worker), memory_->first_env(worker + 1)};
}

void EnvChannel::make_batch(std::size_t bytes) { memory_->make_batch(bytes); }

std::span<char> EnvChannel::batch() { return memory_->batch(); }

void EnvChannel::send(std::span<const std::size_t> envs, std::span<const std::string_view> notes) {
  if (!notes.empty() && notes.size() != envs.size()) {
    throw std::invalid_argument(fmt::format("{} notes for {} envs", notes.size(), envs.size()));
  }
  check_distinct(envs);
  for (std::size_t i = 0; i < envs.size(); ++i) {
    Slot& slot = memory_->slot(envs[i]);
    if (slot.state != State::kIdle) {
      throw std::invalid_argument(fmt::format("env {} is not idle", envs[i]));
    }
    memory_->write_note(slot, notes.empty() ? std::string_view() : notes[i]);
  }

  const rpc::TimePoint now = rpc::Clock::now();
  for (auto env = envs.begin(); env != envs.end();) {
    const std::size_t worker = memory_->worker_of(*env);
    SharedCounter& commands = memory_->worker_state(worker).commands;
    const std::uint64_t before = commands.count();
    std::uint64_t added = 0;
    for (; env != envs.end() && memory_->worker_of(*env) == worker; ++env) {
      Slot& slot = memory_->slot(*env);
      slot.since.store(now, std::memory_order_relaxed);
      slot.state.store(State::kSent, std::memory_order_relaxed);
      memory_->queued(worker, before + added++) = *env;
    }
    commands.raise(added);
  }
}

// The counter only says when to look again: a worker may die between its answer and raising it.
bool EnvChannel::wait(std::size_t count, rpc::TimePoint until) {
  while (true) {
    const std::uint64_t seen = memory_->answers().count();
    std::size_t answered = 0;
    for (const Slot& slot : memory_->slots()) {
      const State state = slot.state;
      if (state == State::kFailed) return true;
      answered += state == State::kAnswered ? 1 : 0;
    }
    if (answered >= count) return true;
    const std::uint64_t target = seen + count - answered;
    // To the scheduler a spinner is load, so it would leave two workers on the other core for good.
    if (memory_->may_spin() && !any_share_a_core(memory_->workers())) {
      memory_->answers().spin(target, until, yields_);
    }
    if (!memory_->answers().wait(target, until)) return false;
  }
}

std::string EnvChannel::take(std::size_t env) {
  Slot& slot = memory_->slot(env);
  if (const State state = slot.state; state != State::kAnswered && state != State::kFailed) {
    throw std::invalid_argument(fmt::format("env {} has not answered", env));
  }
  std::string note = memory_->read_note(slot);
  slot.state.store(State::kIdle, std::memory_order_relaxed);
  return note;
}

std::vector<std::size_t> EnvChannel::busy() const {
  return envs_where(memory_->slots(), [](State state) { return state != State::kIdle; });
}

std::vector<std::size_t> EnvChannel::answered() const {
  const std::span<const Slot> slots = memory_->slots();
  auto envs = envs_where(slots, [](State state) { return state == State::kAnswered; });
  std::ranges::sort(envs, {}, [&](std::size_t env) { return slots[env].since.load(); });
  return envs;
}

std::vector<std::size_t> EnvChannel::failed() const {
  return envs_where(memory_->slots(), [](State state) { return state == State::kFailed; });
}

std::optional<EnvChannel::Stall> EnvChannel::stall(std::size_t worker) const {
  std::optional<Stall> found;
  rpc::TimePoint since = rpc::kNever;
  for (auto [env, end] = envs_of(worker); env < end; ++env) {
    const Slot& slot = memory_->slot(env);
    const State state = slot.state;
    if (state == State::kStarted || (state == State::kSent && slot.since.load() < since)) {
      found = {env, state == State::kStarted, {}};
      since = slot.since;
      if (found->started) break;
    }
  }
  if (found) {
    const rpc::TimePoint now = rpc::Clock::now();
    found->length =
        now - std::min(now, std::max(since, memory_->worker_state(worker).active_at.load()));
  }
  return found;
}

std::vector<std::size_t> EnvChannel::reset_worker(std::size_t worker) {
  std::vector<std::size_t> unanswered;
  for (auto [env, end] = envs_of(worker); env < end; ++env) {
    Slot& slot = memory_->slot(env);
    if (!is_owed(slot.state)) continue;
    slot.state = State::kIdle;
    unanswered.push_back(env);
  }
  memory_->worker_state(worker).commands.reset();
  memory_->worker_state(worker).active_at = rpc::kNever;
  memory_->worker_state(worker).core = -1;
  return unanswered;
}

}  // namespace oxcart
