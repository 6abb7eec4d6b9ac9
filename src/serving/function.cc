#include "serving/function.h"

#include <cxxabi.h>
#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "serving/session_table.h"
#include "serving/worker_pool.h"

namespace oxcart {

Function::Function(Definition definition, const FunctionHost& host)
    : definition_(std::move(definition)),
      pool_(host.pool),
      rules_{host.options.max_depth, host.options.max_leaves, host.options.allow_pickle},
      max_message_bytes_(host.options.limits.max_message_bytes),
      recorder_(host.recorder),
      error_log_(host.error_log),
      sessions_(options().state ? std::make_unique<SessionTable>(*this) : nullptr) {}

Function::~Function() = default;

std::optional<ArrayDevice> Function::state_device() const {
  const std::vector<ArrayDevice>& devices = options().devices;
  const auto found = std::ranges::find(devices, false, &ArrayDevice::is_cpu);
  return found != devices.end() ? std::optional(*found) : std::nullopt;
}

void Function::receive(std::unique_ptr<rpc::Request> request) {
  const bool is_taken = takes(request->mode());
  if (is_taken && sessions_) return sessions_->receive(std::move(request));
  meter_.count_call();
  if (!is_taken) return reject(*request, refusal_of(request->mode()));
  if (!pool_->has_room_for(*this)) return refuse_as_full(*request);
  accept({std::move(request)});
}

bool Function::takes(rpc::CallMode mode) const {
  using enum rpc::CallMode;
  if (sessions_) return mode == kOpen || mode == kInSession;
  if (options().steps || options().yields == Yields::kYes) return mode == kStream;
  return mode == kCall || (mode == kStream && options().yields == Yields::kMaybe);
}

rpc::Error Function::refusal_of(rpc::CallMode mode) const {
  if (mode == rpc::CallMode::kInSession) {
    return {rpc::ErrorKind::kSessionLost,
            fmt::format("the session of '{}' is lost: its function was undefined", name())};
  }
  const std::string_view advice =
      sessions_ ? "keeps state for its callers: use open() to get a session, and call that"
      : takes(rpc::CallMode::kStream)
          ? "is a streaming function: use stream() to get its items"
          : "is a plain function: use call() or submit() to get its result";
  return {rpc::ErrorKind::kOther, fmt::format("'{}' {}", name(), advice)};
}

CallOrder::Place Function::take_place(const rpc::Request& request) {
  CallOrder::Place place;
  pool_->enqueue(
      [&]() OXCART_REQUIRES(pool_lock) { place = pool_->place(request, *this, std::nullopt); });
  return place;
}

void Function::post(std::function<void()> task) {
  pool_->post([self = shared_from_this(), task = std::move(task)]() mutable {
    std::exchange(task, nullptr)();
  });
}

void Function::run_on_close(const OnClose& on_close, const std::vector<std::int64_t>& slots,
                            EndReason reason) {
  try {
    if (on_close) on_close(slots, reason);
  } catch (const abi::__forced_unwind&) {
    throw;
  } catch (const rpc::Error& error) {
    error_log_->log_on_close(name(), error);
  } catch (...) {
    error_log_->log_on_close(name(), current_error(true));
  }
}

void Function::check_can_wait() const {
  if (pool_->is_only_worker() || options().runs_on == pthread_self()) {
    throw rpc::Error(rpc::ErrorKind::kOther,
                     fmt::format("waiting for '{}' here would deadlock: this thread is its only "
                                 "worker. Give it more workers, or await it in an async handler",
                                 name()));
  }
}

bool Function::reply(rpc::Request& request, const rpc::Payload& result, rpc::TimePoint now) {
  if (request.answered()) return true;
  count_if_unwanted(request, now);
  return request.reply(result, now);
}

void Function::reject(rpc::Request& request, const rpc::Error& error) {
  using enum rpc::ErrorKind;
  if (request.answered()) return;
  const rpc::TimePoint now = rpc::Clock::now();
  if (!count_if_unwanted(request, now)) {
    meter_.count_error(error.may_have_run());
  } else if (error.kind() == kRemote || error.kind() == kEncode || error.kind() == kBatch) {
    // The other kinds only restate that the caller has given up.
    meter_.count_error(error.may_have_run());
    error_log_->log_late(name(), request.caller(), error, now);
  }
  request.fail(error);
}

void Function::refuse_as_full(rpc::Request& request) {
  reject(request, {rpc::ErrorKind::kOverloaded,
                   fmt::format("'{}' on '{}' refused the call: its queue is full, at max_queued={}",
                               name(), pool_->peer_name(), pool_->max_queued().value())});
}

bool Function::drop_if_unwanted(rpc::Request& request, rpc::TimePoint now) {
  if (!request.answered() && count_if_unwanted(request, now)) request.drop();
  return request.answered();
}

bool Function::count_if_unwanted(const rpc::Request& request, rpc::TimePoint now) {
  const rpc::Request::Status status = request.status(now);
  if (status == rpc::Request::Status::kWanted) return false;
  meter_.count_unwanted(status);
  return true;
}

FunctionStats Function::stats() const {
  FunctionStats stats = meter_.stats();
  stats.queued = pool_->queued(*this);
  return stats;
}

}  // namespace oxcart
