#include "serving/call_order.h"

#include <algorithm>
#include <iterator>

namespace oxcart {
namespace {

bool has_calls(const CallOrder::Place& run) { return run.use_count() > 1; }

bool goes_with(const CallOrder::Run& run, const CallOrder::Run& other) {
  return run.queue == other.queue && run.lane && run.lane == other.lane;
}

void release_run(const CallOrder::Place& run) {
  if (std::exchange(run->is_held, false) && has_calls(run)) run->queue->release(*run);
}

}  // namespace

CallOrder::Place CallOrder::add(const rpc::Request& request, Queue& queue,
                                std::optional<std::uint64_t> lane) {
  forget_idle();
  Runs& runs = callers_[{request.caller_key(), request.priority()}];
  Run run{&queue, lane, false};
  if (runs.empty()) return runs.emplace_back(std::make_shared<Run>(run));
  if (has_calls(runs.back()) && goes_with(run, *runs.back())) return runs.back();
  if (runs.size() == 1 && !has_calls(runs.back())) {
    *runs.back() = run;
    return runs.back();
  }
  if (runs.size() == 1) waiting_.push_back(&runs);
  run.is_held = true;
  return runs.emplace_back(std::make_shared<Run>(run));
}

void CallOrder::advance() {
  for (Queue* queue : hurried_) queue->set_hurried(false);
  hurried_.clear();
  for (Runs* runs : waiting_) advance(*runs);
  std::erase_if(waiting_, [](const Runs* runs) { return runs->size() == 1; });
}

void CallOrder::advance(Runs& runs) {
  for (;;) {
    release_run(runs.front());
    if (runs.size() == 1 || has_calls(runs.front())) break;
    runs.pop_front();
  }
  const Run& first = *runs.front();
  for (auto next = std::next(runs.begin()); next != runs.end(); ++next) {
    if (has_calls(*next) && !goes_with(**next, first)) {
      first.queue->set_hurried(true);
      hurried_.push_back(first.queue);
      return;
    }
    release_run(*next);
  }
}

// Each time that the callers have doubled, which takes constant time for each.
void CallOrder::forget_idle() {
  constexpr std::size_t kAlwaysKept = 64;
  if (callers_.size() < 2 * std::max(callers_kept_, kAlwaysKept)) return;
  std::erase_if(callers_, [](const auto& caller) {
    return caller.second.size() == 1 && !has_calls(caller.second.front());
  });
  callers_kept_ = callers_.size();
}

}  // namespace oxcart
