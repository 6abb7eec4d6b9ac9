#include "link/poller.h"

#include <sched.h>

#include <algorithm>
#include <climits>
#include <mutex>
#include <optional>
#include <span>
#include <utility>

#include "oxcart/base/futex.h"

namespace oxcart::rpc {
namespace {

using namespace std::chrono_literals;

constexpr Duration kSpinFor = 100us;
// On a core that it shares, a spinner spends most of that time not running.
constexpr Duration kSpinOnSharedCoreFor = SpinPolicy::kLongWait;
// A reply from a core of its own comes within this, and a yield would only delay seeing it.
constexpr Duration kSpinWithoutYieldFor = 15us;
// A yield that takes longer than this has let another thread run.
constexpr Duration kIdleYield = 3us;
constexpr Duration kCheckQuotaEvery = 200ms;
// Reading the clock takes longer than a pass over a ring.
constexpr int kPassesPerClock = 4;
// Asking epoll takes longer still, so a spinner looks for input on the idle sources this often.
constexpr Duration kCheckIdleEvery = 4us;
// Under the lease, a source turns idle when it has gone unused for both of these. By then, its
// visits have cost about as much as the wake-up that it will need.
constexpr Duration kIdleAfter = 1ms;
constexpr std::uint64_t kIdleAfterPasses = 16;

constexpr auto kRelaxed = std::memory_order_relaxed;

bool control(const SharedFd& epoll, int operation, int fd, std::uint32_t events,
             void* tag = nullptr) {
  epoll_event event{.events = events, .data = {.ptr = tag}};
  bool is_done = false;
  epoll.use([&](int own) { is_done = epoll_ctl(own, operation, fd, &event) == 0; });
  return is_done;
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#endif
}

class Count {
 public:
  explicit Count(std::atomic<std::uint32_t>& counter) : counter_(counter) { ++counter_; }
  Count(const Count&) = delete;
  Count& operator=(const Count&) = delete;
  ~Count() { --counter_; }

 private:
  std::atomic<std::uint32_t>& counter_;
};

}  // namespace

// Stops the I/O thread's tick while a thread spins for long, since that thread checks the
// descriptors itself. Among many processes, the ticks of their I/O threads would take a fifth of
// the cores.
class Poller::TickPause {
 public:
  explicit TickPause(Poller& poller) : poller_(poller) { poller_.tick_.cancel(); }
  TickPause(const TickPause&) = delete;
  TickPause& operator=(const TickPause&) = delete;
  ~TickPause() { poller_.tick_.ring_by(Clock::now() + kTick); }

 private:
  Poller& poller_;
};

Poller::Poller(bool spins, std::size_t readers)
    : sources_epoll_(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"),
      io_thread_epoll_(epoll_create1(EPOLL_CLOEXEC), "epoll_create1"),
      readers_(readers),
      spins_(spins),
      next_quota_check_(quota_.exists() ? Clock::now() : kNever),
      times_exhausted_(quota_.times_exhausted()) {
  if (!control(sources_epoll_, EPOLL_CTL_ADD, again_.fd(), EPOLLIN) ||
      !control(io_thread_epoll_, EPOLL_CTL_ADD, sources_epoll_.get(), EPOLLIN)) {
    throw_errno("epoll_ctl");
  }
}

bool Poller::wait(Signal& signal, std::uint32_t seen, TimePoint until, Interrupt interrupt) {
  const TimePoint start = Clock::now();
  if (may_spin(start) && spin(signal, seen, start, until)) return true;
  TimePoint next_interrupt = interrupt != nullptr ? Clock::now() + kInterruptEvery : kNever;
  for (bool has_slept = false; signal.epoch() == seen; has_slept = true) {
    const TimePoint now = Clock::now();
    if (now >= until) {
      if (!has_slept) poll();  // However short the wait, it takes in what has arrived.
      return signal.epoch() != seen;
    }
    if (now >= next_interrupt) {
      interrupt();
      next_interrupt = Clock::now() + kInterruptEvery;
    }
    sleep(signal, seen, std::min(until, next_interrupt));
  }
  spin_policy_.on_slept(Clock::now() - start);
  return true;
}

bool Poller::spin(Signal& signal, std::uint32_t seen, TimePoint start, TimePoint until) {
  const Count awake(signal.awake_);
  const Count spinning(spinners_);
  renew_lease();
  // Where every core is spinning, the I/O thread's tick would take a core from a call.
  if (tick_.postpone(start + kTick / 4, start + kTick)) try_pass(true);
  std::optional<TickPause> tick_pause;
  for (TimePoint now = start;; now = Clock::now()) {
    const Duration spun = now - start;
    const bool takes_over_tick = spun > kTick / 4 && !tick_pause;
    if (takes_over_tick) tick_pause.emplace(*this);
    try_pass(takes_over_tick, now);
    const bool yields = spun >= kSpinWithoutYieldFor || cores_are_short_.load(kRelaxed);
    for (int passes = 1; passes < kPassesPerClock && !yields && signal.epoch() == seen; ++passes) {
      relax();
      try_pass(false, now);
    }
    const bool has_changed = signal.epoch() != seen;
    if (!has_changed && now < until && (!yields || yield(spun))) continue;
    if (now > start) spin_policy_.on_spin(start, now, has_changed);
    return has_changed;
  }
}

bool Poller::may_spin(TimePoint now) {
  if (now >= next_quota_check_.load(kRelaxed)) {
    next_quota_check_ = now + kCheckQuotaEvery;
    const std::uint64_t times = quota_.times_exhausted();
    if (times_exhausted_.exchange(times) < times) spin_policy_.on_quota_exhausted(now);
  }
  return spins_ && spin_policy_.may_spin(now);
}

// Returns false if the waiter should sleep instead.
bool Poller::yield(Duration spun) {
  if (spun >= (cores_are_short_.load(kRelaxed) ? kSpinOnSharedCoreFor : kSpinFor)) return false;
  const TimePoint before = Clock::now();
  if (!yields_.may_yield(before)) return false;
  sched_yield();
  const TimePoint back = Clock::now();
  cores_are_short_.store(back - before > kIdleYield, kRelaxed);
  yields_.on_yield(before, back);
  return true;
}

void Poller::sleep(Signal& signal, std::uint32_t seen, TimePoint until) {
  Lock lock(duty_mutex_);
  if (spinners_.load() == 0 && !has_sleeper_ && !is_closed_) {
    has_sleeper_ = true;
    assign(Duty::kSleeper);
    lock.unlock();
    sleep_on_duty(signal, seen, until);
    lock.lock();
    has_sleeper_ = false;
    if (duty_.load() == Duty::kSleeper) {
      assign(Duty::kLease);
      return;
    }
    lock.unlock();  // A busier thread has taken over.
  } else {
    lock.unlock();
    step_away();
  }
  const Count asleep(signal.asleep_);
  futex_wait(signal.epoch_, seen, until);
}

void Poller::sleep_on_duty(Signal& signal, std::uint32_t seen, TimePoint until) {
  const auto has_ended = [&] {
    return signal.epoch() != seen || duty_.load() != Duty::kSleeper || Clock::now() >= until;
  };
  for (;;) {
    {
      const Count awake(signal.awake_);
      full_pass();
    }
    if (has_ended()) return;
    sleeper_event_.clear();
    sleeper_signal_ = &signal;
    sources_epoll_.use([&](int epoll) {
      if (!has_ended()) wait_readable(epoll, sleeper_event_.fd(), until);
    });
    sleeper_signal_ = nullptr;
  }
}

void Poller::notify_all(Signal& signal) {
  ++signal.epoch_;
  if (sleeper_signal_.load() == &signal) sleeper_event_.set();
  if (signal.asleep_.load() > 0) futex_wake(signal.epoch_, INT_MAX);
}

void Poller::notify_one(Signal& signal) {
  ++signal.epoch_;
  if (signal.awake_.load() > 0) return;
  if (sleeper_signal_.load() == &signal) {
    sleeper_event_.set();
  } else if (signal.asleep_.load() > 0) {
    futex_wake(signal.epoch_, 1);
  }
}

void Poller::poll() {
  renew_lease();
  try_pass(false);
}

void Poller::renew_lease() {
  lease_used_.store(true, kRelaxed);
  if (is_leased()) return;
  const Lock lock(duty_mutex_);
  const bool relieves_sleeper = duty_.load() == Duty::kSleeper;
  assign(Duty::kLease);
  if (relieves_sleeper) sleeper_event_.set();
}

void Poller::step_away() {
  if (!is_leased()) return;
  const Lock lock(duty_mutex_);
  if (!is_leased() || spinners_.load() > 0) return;
  assign(Duty::kIoThread);
  again_.set();  // Its first pass arms the sources.
}

void Poller::assign(Duty duty) {
  const Duty previous = duty_.exchange(duty);
  if (is_closed_) return;
  if ((previous == Duty::kIoThread) != (duty == Duty::kIoThread)) {
    control(io_thread_epoll_, EPOLL_CTL_MOD, sources_epoll_.get(),
            duty == Duty::kIoThread ? +EPOLLIN : 0);
  }
  if (duty == Duty::kLease) tick_.ring_by(Clock::now() + kTick);
  if (duty == Duty::kSleeper) tick_.cancel();
}

void Poller::on_io_thread_ready() { full_pass(); }

void Poller::on_tick() {
  tick_.clear();
  if (!is_leased()) return;
  if (!lease_used_.exchange(false, kRelaxed)) step_away();
  try_pass(true);
  if (is_leased()) tick_.ring_by(Clock::now() + kTick);
}

void Poller::try_pass(bool check_descriptors, TimePoint lately) {
  if (!pass_mutex_.try_lock()) return;
  const Lock lock(pass_mutex_, std::adopt_lock);
  const bool checks_idle = active_.size() < sources_.size() && lately >= next_events_;
  pass(check_descriptors || checks_idle || active_sockets_ > 1, lately);
}

// One busy link brings pass after pass, and must not keep the I/O thread from the others.
void Poller::full_pass() {
  while (pass_mutex_.is_wanted()) sched_yield();
  const Lock lock(pass_mutex_);
  pass(true, Clock::now());
}

// Off the lease, every pass ends by arming the sources, whoever makes it: it
// may have used up the very wake-up that the thread on duty was waiting for.
void Poller::pass(bool check_descriptors, TimePoint lately) {
  if (check_descriptors) take_events(lately);
  if (has_activated_.load()) take_activated();
  // A lone socket is read blindly: that costs what asking epoll does, and saves a system call.
  if (!check_descriptors && active_sockets_ == 1) {
    (*std::ranges::find_if(active_, &Source::is_socket))->on_readable();
  }
  readers_.can_help() && active_.size() > 1 ? pump_side_by_side(lately) : pump_in_turn(lately);

  if (is_leased()) {
    if (++passes_since_idling_ < kIdleAfterPasses || lately - last_idling_ < kIdleAfter) return;
  } else {
    bool quiet = true;
    for (Source* const source : active_) quiet &= source->arm();
    if (!quiet) again_.set();
  }
  idle_unused(lately);
}

void Poller::take_events(TimePoint lately) {
  next_events_ = lately + kCheckIdleEvery;
  const std::span<epoll_event> events = events_;
  int count = 0;
  sources_epoll_.use([&](int epoll) {
    count = epoll_wait(epoll, events.data(), static_cast<int>(events.size()), 0);
  });
  for (const epoll_event& event : events.first(std::max(count, 0))) {
    auto* const source = static_cast<Source*>(event.data.ptr);
    if (source == nullptr) {
      again_.clear();
      continue;
    }
    if (event.events != EPOLLOUT) source->on_readable();
    activate(*source);
  }
}

inline void Poller::pump_in_turn(TimePoint lately) {
  bool has_ended = false;
  for (Source* const source : active_) {
    if (!source->pump(lately)) has_ended = source->has_ended_ = true;
  }
  if (has_ended) remove_ended();
}

void Poller::pump_side_by_side(TimePoint lately) {
  const auto others = std::ranges::partition(active_, &Source::has_work);
  const std::span ready(active_.begin(), others.begin());
  readers_.for_each(ready.size(), [ready, lately](std::size_t index) {
    ready[index]->has_ended_ = !ready[index]->pump(lately);
  });
  remove_ended();
}

void Poller::remove_ended() {
  std::erase_if(active_, [this](Source* source) OXCART_REQUIRES(pass_mutex_) {
    if (!source->has_ended_) return false;
    control(sources_epoll_, EPOLL_CTL_DEL, source->fd(), 0);
    active_sockets_ -= source->is_socket() ? 1 : 0;
    sources_.erase(source);
    return true;
  });
}

// The flag goes up first. So a pass that has used up a source's wake-up, and finds that it is no
// longer idle, waits here for it to be listed.
void Poller::list_as_activated(Source& source) {
  const Lock lock(activated_mutex_);
  has_activated_ = true;
  if (source.is_idle_.exchange(false)) activated_.push_back(&source);
}

void Poller::take_activated() {
  const Lock lock(activated_mutex_);
  has_activated_ = false;
  for (Source* const source : activated_) {
    source->on_activated();
    active_.push_back(source);
    active_sockets_ += source->is_socket() ? 1 : 0;
  }
  activated_.clear();
}

void Poller::idle_unused(TimePoint lately) {
  last_idling_ = lately;
  passes_since_idling_ = 0;
  if (sources_.size() <= kFewSources) return;
  std::erase_if(active_, [this](Source* source) OXCART_REQUIRES(pass_mutex_) {
    source->is_idle_ = true;
    if (!source->try_idle() && source->is_idle_.exchange(false)) return false;
    active_sockets_ -= source->is_socket() ? 1 : 0;
    return true;
  });
}

void Poller::watch_writable(Source& source, bool enabled) {
  control(sources_epoll_, EPOLL_CTL_MOD, source.fd(), EPOLLIN | (enabled ? +EPOLLOUT : 0), &source);
}

void Poller::add(const std::shared_ptr<Source>& source, const std::function<void()>& set_up) {
  const Lock lock(pass_mutex_);
  if (!control(sources_epoll_, EPOLL_CTL_ADD, source->fd(), EPOLLIN, source.get())) {
    throw_errno("epoll_ctl");
  }
  try {
    sources_.emplace(source.get(), source);
    // The lists have room for every source, so that moving one between them cannot fail.
    events_.resize(sources_.size() + 1);
    active_.reserve(events_.capacity());
    Lock activated(activated_mutex_);
    activated_.reserve(events_.capacity());
    activated.unlock();
    set_up();
  } catch (...) {
    control(sources_epoll_, EPOLL_CTL_DEL, source->fd(), 0);
    sources_.erase(source.get());
    throw;
  }
  active_.push_back(source.get());
  active_sockets_ += source->is_socket() ? 1 : 0;
  again_.set();
}

void Poller::between_passes(const std::function<void()>& task) {
  const Lock lock(pass_mutex_);
  task();
}

void Poller::clear() {
  const Lock lock(pass_mutex_);
  for (const auto& [source, owner] : sources_) {
    control(sources_epoll_, EPOLL_CTL_DEL, source->fd(), 0);
    activate(*source);  // So that no writer lists it later.
  }
  take_activated();
  active_.clear();
  active_sockets_ = 0;
  sources_.clear();
  readers_.clear();
}

void Poller::close() {
  Lock lock(duty_mutex_);
  is_closed_ = true;
  assign(Duty::kIoThread);
  lock.unlock();
  sleeper_event_.set();
  sources_epoll_.close();  // It waits for the sleeper, which uses its event meanwhile.
  sleeper_event_.close();
  io_thread_epoll_.close();
  again_.close();
  tick_.close();
}

}  // namespace oxcart::rpc
