#pragma once

#include <sys/epoll.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <unordered_map>
#include <vector>

#include "link/reader_pool.h"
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
///
/// A pass visits only the active sources. The others are idle: they stay armed, and come back when
/// their descriptors are ready or they are written to.
class Poller {
 public:
  /// Its methods are called by one thread at a time. Different sources may be pumped at once.
  class Source {
   public:
    virtual ~Source() = default;
    virtual int fd() const = 0;
    /// Whether input always shows on `fd()`, and only there.
    virtual bool is_socket() const = 0;
    virtual void on_readable() = 0;
    /// Whether `pump` is worth calling. It makes no system call.
    virtual bool has_work() const = 0;
    /// Does a bounded amount of the work that is ready. Returns false when it has ended for good.
    /// `lately` is the last reading of the clock, which may be a few passes old.
    virtual bool pump(TimePoint lately) = 0;
    /// Makes later work show on `fd()`. Returns false if there is work already.
    virtual bool arm() = 0;
    /// Arms it if it has nothing to send, and has not been used since this was last called.
    virtual bool try_idle() = 0;
    /// It is no longer idle, which counts as a use.
    virtual void on_activated() = 0;

   private:
    friend class Poller;

    std::atomic<bool> is_idle_{false};  // Whoever clears it must see that the source is listed.
    bool has_ended_ = false;
  };

  /// The longest that input waits when the lease's holders have turned to something else.
  static constexpr Duration kTick = std::chrono::milliseconds(1);
  static constexpr Duration kInterruptEvery = std::chrono::milliseconds(100);

  /// A node with no more sources than this keeps them all active.
  static constexpr std::size_t kFewSources = 8;

  /// Without `spins`, a waiter sleeps at once. For `readers`, see `NodeOptions`.
  Poller(bool spins, std::size_t readers);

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
  /// Includes `source` in the next pass. A thread that gives it something to send calls this
  /// afterwards, so that either this finds it idle or `try_idle` finds the work.
  void activate(Source& source) {
    if (source.is_idle_.load()) list_as_activated(source);
  }
  /// Any thread may call this, for a source that has been added and has not ended.
  void watch_writable(Source& source, bool enabled);

  // For the I/O thread, which calls `on_io_thread_ready` and `on_tick` when their descriptors are
  // readable.
  /// `set_up` runs when the source is registered, and before any thread pumps it. If it
  /// throws, the source is not added.
  void add(const std::shared_ptr<Source>& source, const std::function<void()>& set_up);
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
  void take_events(TimePoint lately) OXCART_REQUIRES(pass_mutex_);
  void pump_in_turn(TimePoint lately) OXCART_REQUIRES(pass_mutex_);
  void pump_side_by_side(TimePoint lately) OXCART_REQUIRES(pass_mutex_);
  void remove_ended() OXCART_REQUIRES(pass_mutex_);
  void list_as_activated(Source& source);
  void take_activated() OXCART_REQUIRES(pass_mutex_);
  void idle_unused(TimePoint lately) OXCART_REQUIRES(pass_mutex_);

  SharedFd sources_epoll_;
  SharedFd io_thread_epoll_;  // It watches that one only while the I/O thread is on duty.
  EventFd again_;
  EventFd sleeper_event_;
  Alarm tick_;

  WaiterAwareMutex pass_mutex_;  // It is held for each pass over the sources.
  std::unordered_map<Source*, std::shared_ptr<Source>> sources_ OXCART_GUARDED_BY(pass_mutex_);
  std::vector<Source*> active_ OXCART_GUARDED_BY(pass_mutex_);
  std::size_t active_sockets_ OXCART_GUARDED_BY(pass_mutex_) = 0;
  std::vector<epoll_event> events_ OXCART_GUARDED_BY(pass_mutex_) = {
      epoll_event{}};  // One is for `again_`.
  TimePoint next_events_ OXCART_GUARDED_BY(pass_mutex_);
  TimePoint last_idling_ OXCART_GUARDED_BY(pass_mutex_);
  std::uint64_t passes_since_idling_ OXCART_GUARDED_BY(pass_mutex_) = 0;
  ReaderPool readers_ OXCART_GUARDED_BY(pass_mutex_);

  Mutex activated_mutex_;  // No other lock is taken under it.
  std::vector<Source*> activated_ OXCART_GUARDED_BY(activated_mutex_);
  std::atomic<bool> has_activated_{false};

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
