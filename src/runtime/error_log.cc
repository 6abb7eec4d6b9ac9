#include "runtime/error_log.h"

#include <fmt/format.h>

namespace oxcart {

void ErrorLog::log_late(std::string_view function, std::string_view caller, const rpc::Error& error,
                        rpc::TimePoint now) {
  if (!logs_late_) return;
  log(function, fmt::format("'{}' failed after its caller '{}' had given up", function, caller),
      error, now);
}

void ErrorLog::log_unread(std::string_view function, const rpc::Error& error, rpc::TimePoint now) {
  log(function, fmt::format("a call of '{}' failed, and nobody read its future", function), error,
      now);
}

void ErrorLog::log_on_close(std::string_view function, const rpc::Error& error) {
  log(function, fmt::format("the on_close of '{}' failed", function), error, rpc::Clock::now());
}

void ErrorLog::log(std::string_view function, std::string_view what, const rpc::Error& error,
                   rpc::TimePoint now) {
  if (!sink_) return;
  Lock lock(mutex_);
  if (now >= period_end_) {
    period_end_ = now + kPeriod;
    logged_.clear();
  }
  if (logged_.size() == kMostPerPeriod || !logged_.emplace(function, error.type_name()).second) {
    ++left_out_;
    return;
  }
  const std::uint64_t left_out = std::exchange(left_out_, 0);
  lock.unlock();

  std::string message = fmt::format("{}: {}", peer_, what);
  if (left_out > 0) message += fmt::format(" ({} earlier such errors were not logged)", left_out);
  if (!error.traceback().empty()) {
    message += ":\n" + error.traceback().substr(0, error.traceback().find_last_not_of('\n') + 1);
  } else if (!error.type_name().empty()) {
    message += fmt::format(": {}: {}", error.type_name(), error.what());
  } else {
    message += fmt::format(": {}", error.what());
  }
  sink_(rpc::LogLevel::kError, message);
}

}  // namespace oxcart
