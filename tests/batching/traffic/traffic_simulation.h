#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <random>
#include <vector>

#include "oxcart/batching/batch_policy.h"

// One worker and its callers, on a fake clock.

namespace oxcart::traffic {

using TimePoint = AdaptiveWait::TimePoint;
using Duration = AdaptiveWait::Duration;

struct Model {
  Duration fixed;
  Duration per_row;
};

struct Call {
  std::size_t caller;
  TimePoint made;
};

class Simulation {
 public:
  static constexpr std::int64_t kMaxSize = 128;

  Simulation(Model model, std::optional<Duration> max_wait)
      : model_(model), policy_({kMaxSize}, max_wait) {}

  /// Calls a second, from callers that each make a call `think` after an answer, on average.
  double throughput(std::size_t callers, std::size_t in_flight, Duration think) {
    think_ = think;
    for (std::size_t i = 0; i < callers * in_flight; ++i) schedule(i % callers, draw(think));
    run();
    return static_cast<double>(latencies_.size()) /
           std::chrono::duration<double>(now_ - warm_since_).count();
  }

  /// Seconds, for bursts that start at random, `period` apart on average. The calls of a burst come
  /// from `callers` in turn, `gap` apart on average. Bursts of one are a Poisson stream.
  double p99(Duration period, std::size_t burst, Duration gap, std::size_t callers) {
    Duration start{};
    for (std::size_t made = 0; made < kOpenCalls; start += draw(period)) {
      Duration at = start;
      for (std::size_t i = 0; i < burst; ++i, at += draw(gap)) schedule(made++ % callers, at);
    }
    run();
    const auto p99 = latencies_.end() - static_cast<std::ptrdiff_t>(latencies_.size() / 100);
    std::ranges::nth_element(latencies_, p99);
    return std::chrono::duration<double>(*p99).count();
  }

 private:
  static constexpr std::size_t kOpenCalls = 48'000;
  static constexpr int kWarmBatches = 50;
  static constexpr int kClosedBatches = 1000;

  Duration draw(Duration mean) {
    return std::chrono::duration_cast<Duration>(mean * std::exponential_distribution()(random_));
  }

  void schedule(std::size_t caller, Duration after) { arrivals_.emplace(now_ + after, caller); }

  void admit_arrivals() {
    while (!arrivals_.empty() && arrivals_.begin()->first <= now_) {
      const auto [made, caller] = *arrivals_.begin();
      arrivals_.erase(arrivals_.begin());
      policy_.add({caller, made}, 0, 1, made, {}, {}, {.caller = &keys_.at(caller)});
    }
  }

  void run() {
    for (int batches = 0; think_ ? batches < kClosedBatches : !arrivals_.empty();) {
      admit_arrivals();
      const auto batch = policy_.take(now_, [](const Call&) { return false; });
      if (!batch) {
        now_ = std::min(policy_.next_due(),
                        arrivals_.empty() ? TimePoint::max() : arrivals_.begin()->first);
        continue;
      }
      const double noise = std::uniform_real_distribution(1.0, 1.05)(noise_);
      now_ += std::chrono::duration_cast<Duration>(noise *
                                                   (model_.fixed + batch->rows * model_.per_row));
      admit_arrivals();
      policy_.finish(batch->run, now_, true);
      for (const auto& slice : batch->slices) answer(slice.task);
      if (++batches != kWarmBatches) continue;
      latencies_.clear();
      warm_since_ = now_;
    }
  }

  void answer(const Call& call) {
    latencies_.push_back(now_ - call.made);
    if (think_) schedule(call.caller, *think_ * 3 / 4 + draw(*think_ / 4));
  }

  Model model_;
  BatchPolicy<Call> policy_;
  std::optional<Duration> think_;
  std::mt19937_64 random_{1};  // NOLINT(bugprone-random-generator-seed)
  std::mt19937_64 noise_{2};   // NOLINT(bugprone-random-generator-seed)
  std::vector<char> keys_ = std::vector<char>(256);
  std::multimap<TimePoint, std::size_t> arrivals_;
  TimePoint now_{std::chrono::hours(1)};
  TimePoint warm_since_;
  std::vector<Duration> latencies_;
};

}  // namespace oxcart::traffic
