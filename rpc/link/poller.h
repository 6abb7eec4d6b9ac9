#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "link/spin_policy.h"
#include "os/cpu_quota.h"
#include "os/events.h"
#include "os/waiter_aware_mutex.h"
#include "oxcart/base/fd.h"
#include "oxcart/base/mutex.h"
#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/signal.h"
#include "oxcart/rpc/yield_policy.h"

namespace oxcart::rpc {

/// Decides which thread reads a node's connections.
///
/// Waking a thread costs more than a whole call, so a thread that waits for a reply or a request
/// reads the connections itself. At any time the duty to notice input lies with one of:
///
/// - the lease: threads that are spinning, or were within the last tick. Writers wake nobody.
///   The I/O thread makes a pass after a tick without a spin, and ends a lease that has gone
///   unused.
/// - the sleeper: a waiter that has stopped spinning, and sleeps on the descriptors.
/// - the I/O thread.
class Poller {
 public:
  /// Its methods are called by one thread at a time.
  class Source {
   public:
    virtual ~Source() = default;
    virtual int fd() const = 0;
    /// Whether input always shows on `fd()`, and only there.
    virtual bool is_socket() const = 0;
    virtual void on_readable() = 0;
    /// Does a bounded amount of the work that is ready. Returns false when it has ended for good.
    /// `lately` is the last reading of the clock, which may be a few passes old.
    virtual bool pump(TimePoint lately) = 0;
    /// Makes later work show on `fd()`. Returns false if there is work already.
    virtual bool arm() = 0;
  };

  /// The longest that input waits when the lease's holders have turned to something else.
  static constexpr Duration kTick = std::chrono::milliseconds(1);
  static constexpr Duration kInterruptEvery = std::chrono::milliseconds(100);

  /// Without `spins`, a waiter sleeps at once.
  explicit Poller(bool spins);

  /// Returns true when `signal` has left the epoch `seen`, and false when `until` passed first.
  bool wait(Signal& signal, std::uint32_t seen, TimePoint until, Interrupt interrupt);
  void notify_all(Signal& signal);
  void notify_one(Signal& signal);

  /// One pass over the sources, unless another thread is making one. It renews the lease.
  void poll();
  /// Ends the lease early, if nobody is spinning.
  void step_away();
  /// True when every source will be pumped within a tick, so that a write may be put off.
  bool is_leased() const { return duty_.load() == Duty::kLease; }

  /// Makes sure that a pass follows soon. Any thread may call it.
  void ask_for_pass() const {
    if (!is_leased()) again_.set();
  }
  /// Any thread may call this, for a source that has been added and has not ended.
  void watch_writable(Source& source, bool enabled);

  // For the I/O thread, which calls `on_io_thread_ready` and `on_tick` when their descriptors are
  // readable.
  /// `set_up` runs when the source is registered, and before any thread pumps it. If it
  /// throws, the source is not added.
  void add(std::shared_ptr<Source> source, const std::function<void()>& set_up);
  /// Runs `task` while no thread is reading.
  void between_passes(const std::function<void()>& task);
  void clear();
  int io_thread_fd() const { return io_thread_epoll_.get(); }
  int tick_fd() const { return tick_.fd(); }
  void on_io_thread_ready();
  void on_tick();

  /// Closes its descriptors, after `clear` and once the I/O thread has ended. Threads may go on
  /// waiting for signals.
  void close();

 private:
  enum class Duty : std::uint8_t { kLease, kSleeper, kIoThread };
  class TickPause;

  bool spin(Signal& signal, std::uint32_t seen, TimePoint start, TimePoint until);
  bool may_spin(TimePoint now);
  bool yield(Duration spun);
  void sleep(Signal& signal, std::uint32_t seen, TimePoint until);
  void sleep_on_duty(Signal& signal, std::uint32_t seen, TimePoint until);
  void renew_lease();
  void assign(Duty duty) OXCART_REQUIRES(duty_mutex_);
  void try_pass(bool check_descriptors, TimePoint lately = Clock::now());
  void full_pass();
  void pass(bool check_descriptors, TimePoint lately) OXCART_REQUIRES(pass_mutex_);

  SharedFd sources_epoll_;
  SharedFd io_thread_epoll_;  // It watches that one only while the I/O thread is on duty.
  EventFd again_;
  EventFd sleeper_event_;
  Alarm tick_;

  WaiterAwareMutex pass_mutex_;  // It is held for each pass over the sources.
  std::vector<std::shared_ptr<Source>> sources_ OXCART_GUARDED_BY(pass_mutex_);
  std::size_t sockets_ OXCART_GUARDED_BY(pass_mutex_) = 0;

  Mutex duty_mutex_;  // It is held to change `duty_`, too.
  std::atomic<Duty> duty_{Duty::kIoThread};
  bool has_sleeper_ OXCART_GUARDED_BY(duty_mutex_) =
      false;  // It stays set until a relieved sleeper has woken.
  bool is_closed_ OXCART_GUARDED_BY(duty_mutex_) = false;

  std::atomic<Signal*> sleeper_signal_{nullptr};
  std::atomic<std::uint32_t> spinners_{0};
  std::atomic<bool> lease_used_{false};
  std::atomic<bool> cores_are_short_{false};
  YieldPolicy yields_;

  const bool spins_;
  const CpuQuota quota_;
  std::atomic<TimePoint> next_quota_check_;
  std::atomic<std::uint64_t> times_exhausted_;
  SpinPolicy spin_policy_;
};

}  // namespace oxcart::rpc
