#include "oxcart/batching/adaptive_wait.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace oxcart {
namespace {

using namespace std::chrono_literals;

constexpr int kPromptEnough = 2;
constexpr int kMostPromptness = 4;
// Among many callers that do not wait for answers, some look steady by chance. So callers are
// waited for only when none has changed its window for so many batches.
constexpr std::uint64_t kCalmBatches = 8;
// Arrivals belong to one burst if they are closer than this part of the fixed cost.
constexpr int kCloseGapsPerCost = 4;
constexpr double kBurstyShare = 0.4;
// A burst has ended after a silence of so many of its usual gaps. To cut one short costs a whole
// batch, so the silence is never less than a small part of that.
constexpr int kGapsOfSilence = 8;
constexpr int kLeastSilencesPerCost = 20;
constexpr int kGapsRemembered = 16;
constexpr std::uint64_t kProbeEvery = 1024;
constexpr AdaptiveWait::Duration kForgetEvery = 1s;

}  // namespace

// Keeps the sums over all callers true.
template <typename Change>
void AdaptiveWait::update(Caller& caller, const Change& change) {
  not_waiting_ -= caller.is_waiting() ? 0 : 1;
  expected_ -= expected_of(caller);
  change();
  not_waiting_ += caller.is_waiting() ? 0 : 1;
  expected_ += expected_of(caller);
}

// One that is still away when the next batch ends has taken longer than the fixed cost.
std::int64_t AdaptiveWait::expected_of(const Caller& caller) const {
  const bool is_coming = caller.is_away && !caller.has_left && caller.answered_by == ends_ &&
                         caller.promptness >= kPromptEnough;
  return is_coming ? caller.window - caller.unanswered : 0;
}

void AdaptiveWait::on_arrival(CallerKey key, TimePoint now) {
  const auto [entry, is_new] = callers_.try_emplace(key);
  Caller& caller = entry->second;
  if (is_new) ++not_waiting_;
  update(caller, [&] {
    caller.has_left = false;
    if (++caller.unanswered > caller.window) caller.is_steady = false;
    if (caller.unanswered < caller.window || !std::exchange(caller.is_away, false)) return;
    // With some margin, since a stream at an even pace takes just about the cost of a batch.
    const bool was_prompt = now - caller.answered_at < cost_.fixed() * 7 / 8;
    caller.promptness = std::clamp(caller.promptness + (was_prompt ? 1 : -1), 0, kMostPromptness);
  });
  was_a_return_ = caller.promptness >= kPromptEnough && ends_ >= calm_from_;
  measure_gap(now);
}

void AdaptiveWait::measure_gap(TimePoint now) {
  const Duration gap = std::max(now - last_arrival_, Duration::zero());
  last_arrival_ += gap;
  const bool is_close = gap < cost_.fixed() / kCloseGapsPerCost;
  share_of_close_gaps_ += ((is_close ? 1 : 0) - share_of_close_gaps_) / kGapsRemembered;
  if (is_close) close_gap_ += (gap - close_gap_) / kGapsRemembered;
}

void AdaptiveWait::on_withdrawal(CallerKey key) {
  Caller& caller = callers_.at(key);
  update(caller, [&] { --caller.unanswered; });
}

void AdaptiveWait::on_departure(CallerKey key) {
  const auto entry = callers_.find(key);
  if (entry != callers_.end()) update(entry->second, [&] { entry->second.has_left = true; });
}

void AdaptiveWait::on_start() {
  ++running_;
  ++starts_;
}

void AdaptiveWait::on_end(const BatchRun& run, TimePoint now, bool succeeded) {
  --running_;
  ++ends_;
  last_end_ = now;
  expected_ = 0;
  if (succeeded) cost_.observe(run.rows, now - run.start);
  for (const CallerKey key : run.callers) {
    Caller& caller = callers_.at(key);
    update(caller, [&] { answer(caller, now); });
  }
  if (now >= next_forgetting_) forget_departed(now);
}

void AdaptiveWait::answer(Caller& caller, TimePoint now) {
  if (std::exchange(caller.answered_by, ends_) != ends_) {
    caller.is_steady = std::exchange(caller.window, caller.unanswered) == caller.unanswered;
    if (!caller.is_steady) calm_from_ = ends_ + kCalmBatches;
    caller.is_away = true;
    caller.answered_at = now;
  }
  --caller.unanswered;
}

void AdaptiveWait::forget_departed(TimePoint now) {
  next_forgetting_ = now + kForgetEvery;
  std::erase_if(callers_, [this, now](const auto& entry) {
    const Caller& caller = entry.second;
    const bool is_gone = caller.unanswered == 0 && now - caller.answered_at > kForgetEvery;
    if (is_gone && !caller.is_waiting()) --not_waiting_;
    return is_gone;
  });
}

// Waiting keeps batches at one size, which hides how much of their cost is fixed.
bool AdaptiveWait::is_probing() const {
  return starts_ % kProbeEvery == 0 || (!cost_.has_slope() && std::has_single_bit(starts_));
}

AdaptiveWait::TimePoint AdaptiveWait::due(const Queue& queue) const {
  const bool has_spare_worker = running_ + 1 < workers_;
  if (not_waiting_ == 0 || has_spare_worker || is_probing()) return queue.oldest;
  const TimePoint latest = queue.first_deadline - 2 * cost_.predict(queue.rows + expected_);
  return std::min(std::max(end_of_returns(queue), end_of_burst(queue)), latest);
}

// Holding n calls for a time w, to gain m, raises the throughput if n * w < m * the fixed cost.
AdaptiveWait::TimePoint AdaptiveWait::end_of_returns(const Queue& queue) const {
  if (expected_ == 0 || ends_ < calm_from_) return queue.oldest;
  const auto calls = static_cast<std::int64_t>(queue.calls);
  const Duration worth = cost_.fixed() / calls * std::min(expected_, calls);
  return std::min(std::max(last_arrival_, last_end_) + worth, last_end_ + cost_.fixed());
}

// No call waits longer for this than it might behind a batch that had left without it.
AdaptiveWait::TimePoint AdaptiveWait::end_of_burst(const Queue& queue) const {
  if (was_a_return_ || share_of_close_gaps_ < kBurstyShare) return queue.oldest;
  const Duration silence =
      std::clamp(kGapsOfSilence * close_gap_, cost_.fixed() / kLeastSilencesPerCost,
                 cost_.fixed() / kCloseGapsPerCost);
  return std::min(last_arrival_ + silence, queue.oldest + cost_.fixed());
}

}  // namespace oxcart
