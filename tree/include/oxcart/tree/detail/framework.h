#pragma once

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>

namespace oxcart {

/// What a framework keeps for each thread, such as torch's gradient, inference and autocast modes.
/// Coroutines share threads, so each keeps its own here while it is suspended.
class ThreadModes {
 public:
  virtual ~ThreadModes() = default;
  /// Exchanges these with the calling thread's.
  virtual void swap_with_thread() = 0;
};

/// The hooks by which the core reaches the program's tensor framework. The libtorch adapter and the
/// Python extension each install a subclass; this class itself stands for no framework. Any thread
/// may call a hook, and none but `thread_count` is called with a lock held.
class Framework {
 public:
  static Framework& current();
  /// `framework` must never be destroyed, because a handler may outlast `main`.
  static void install(Framework& framework);

  virtual ~Framework() = default;

  /// Runs first on each worker thread that a peer starts.
  virtual void start_worker() {}
  /// Runs on a worker before each call or batch. It turns gradients off, and leaves them so.
  virtual void before_handler() {}
  /// Turns the calling thread's gradients on or off, and returns whether they were on.
  virtual bool set_gradients(bool /*enabled*/) { return false; }
  /// A copy of the calling thread's modes, or null if there are none to keep.
  virtual std::unique_ptr<ThreadModes> copy_modes() { return nullptr; }

  /// The most threads that one large copy may use. By default, the CPUs that the process may use.
  virtual std::int64_t thread_count();
  /// The message of one of the framework's own errors, which callers see as a `RuntimeError`.
  virtual std::optional<std::string> message_of(const std::exception& /*thrown*/) { return {}; }
};

/// Turns the calling thread's gradients off for as long as it lives.
class GradientsOff {
 public:
  GradientsOff() : framework_(Framework::current()), were_on_(framework_.set_gradients(false)) {}
  GradientsOff(const GradientsOff&) = delete;
  GradientsOff& operator=(const GradientsOff&) = delete;
  ~GradientsOff() { framework_.set_gradients(were_on_); }

 private:
  Framework& framework_;
  bool were_on_;
};

}  // namespace oxcart
