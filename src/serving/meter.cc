#include "serving/meter.h"

#include <utility>

namespace oxcart {

// What runs for each call is not inlined, so that `make counters` can weigh it by its name.

[[gnu::noinline]] Meter::HandlerRun::HandlerRun(Meter& meter, rpc::TimePoint start,
                                                std::optional<rpc::Duration> wait)
    : meter_(&meter) {
  const Lock lock(meter.mutex_);
  if (meter.spare_.empty()) meter.spare_.emplace_back();
  start_ = meter.spare_.begin();
  *start_ = start;
  meter.running_.splice(meter.running_.end(), meter.spare_, start_);
  if (wait) meter.stats_.queue_time.add(*wait);
}

Meter::HandlerRun::HandlerRun(HandlerRun&& other) noexcept { *this = std::move(other); }

Meter::HandlerRun& Meter::HandlerRun::operator=(HandlerRun&& other) noexcept {
  std::swap(meter_, other.meter_);
  std::swap(start_, other.start_);
  return *this;
}

[[gnu::noinline]] Meter::HandlerRun::~HandlerRun() {
  if (meter_ == nullptr) return;
  const Lock lock(meter_->mutex_);
  meter_->spare_.splice(meter_->spare_.begin(), meter_->running_, start_);
}

[[gnu::noinline]] void Meter::HandlerRun::finish(rpc::TimePoint now) {
  if (meter_ == nullptr) return;
  Meter& meter = *std::exchange(meter_, nullptr);
  const rpc::Duration took = now - *start_;
  meter.last_run_time_.store(took, std::memory_order_relaxed);
  const Lock lock(meter.mutex_);
  meter.spare_.splice(meter.spare_.begin(), meter.running_, start_);
  meter.stats_.run_time.add(took);
}

// Clang cannot follow a lock that is a member.
[[gnu::noinline]] Meter::Batch::Batch(Meter& meter, std::int64_t rows,
                                      CloseReason reason) OXCART_NO_THREAD_SAFETY_ANALYSIS
    : lock_(meter.mutex_),
      stats_(meter.stats_) {
  ++stats_.batch_sizes[rows];
  ++stats_.closed_by.at(static_cast<std::size_t>(reason));
}

[[gnu::noinline]] Meter::Batch::~Batch() = default;

[[gnu::noinline]] void Meter::Batch::count_wait(rpc::Duration wait) { stats_.queue_time.add(wait); }

[[gnu::noinline]] void Meter::count_call() { ++calls_; }

void Meter::count_error(bool may_have_run) {
  const Lock lock(mutex_);
  ++stats_.errors;
  if (!may_have_run) ++stats_.refused;
}

void Meter::count_unwanted(rpc::Request::Status status) {
  const Lock lock(mutex_);
  ++(status == rpc::Request::Status::kExpired ? stats_.expired : stats_.cancelled);
}

void Meter::count_padding(Positions positions) {
  const Lock lock(mutex_);
  stats_.positions.real += positions.real;
  stats_.positions.all += positions.all;
}

void Meter::count_session() {
  const Lock lock(mutex_);
  ++stats_.sessions;
}

void Meter::count_session_end(EndReason reason) {
  const Lock lock(mutex_);
  --stats_.sessions;
  ++stats_.sessions_ended.at(static_cast<std::size_t>(reason));
}

void Meter::count_streams(std::int64_t change) {
  const Lock lock(mutex_);
  stats_.streams += change;
}

void Meter::count_item() {
  const Lock lock(mutex_);
  ++stats_.items;
}

FunctionStats Meter::stats() const {
  const Lock lock(mutex_);
  FunctionStats stats = stats_;
  stats.calls = calls_;
  stats.running = running_.size();
  if (!running_.empty()) stats.running_for = rpc::Clock::now() - running_.front();
  return stats;
}

}  // namespace oxcart
