#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include "oxcart/base/fd.h"
#include "oxcart/base/mutex.h"
#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/options.h"

namespace oxcart {

/// Logs a peer's errors that reach nobody, at a limited rate. Any thread may use it.
class ErrorLog {
 public:
  /// In each period it logs at most this many errors, and each type once for each function.
  static constexpr std::size_t kMostPerPeriod = 5;
  static constexpr rpc::Duration kPeriod = std::chrono::seconds(10);

  ErrorLog(std::string peer, rpc::LogSink sink) : peer_(std::move(peer)), sink_(std::move(sink)) {}

  /// A handler has failed after `caller` gave up.
  void log_late(std::string_view function, std::string_view caller, const rpc::Error& error,
                rpc::TimePoint now);
  /// A call has failed, and its future was dropped unread.
  void log_unread(std::string_view function, const rpc::Error& error, rpc::TimePoint now);
  /// The function's `on_close` has thrown.
  void log_on_close(std::string_view function, const rpc::Error& error);
  /// The peer is closing, which may well make the handlers that still run fail.
  void stop_logging_late() { logs_late_ = false; }
  /// Whether this is a forked child, where the peer's calls never end.
  bool is_inherited() const { return generation_ != fork_generation(); }

 private:
  void log(std::string_view function, std::string_view what, const rpc::Error& error,
           rpc::TimePoint now);

  const std::uint32_t generation_ = fork_generation();
  const std::string peer_;
  const rpc::LogSink sink_;
  std::atomic<bool> logs_late_{true};

  Mutex mutex_;
  rpc::TimePoint period_end_ OXCART_GUARDED_BY(mutex_);
  std::set<std::pair<std::string, std::string>> logged_
      OXCART_GUARDED_BY(mutex_);  // Functions and types, in this period.
  std::uint64_t left_out_ OXCART_GUARDED_BY(mutex_) = 0;
};

}  // namespace oxcart
