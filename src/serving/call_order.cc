#include "serving/call_order.h"

#include <algorithm>
#include <iterator>

namespace oxcart {
namespace {

bool has_calls(const CallOrder::Place& sequence) { return sequence.use_count() > 1; }

bool goes_with(const CallOrder::Sequence& sequence, const CallOrder::Sequence& other) {
  return sequence.queue == other.queue && sequence.lane && sequence.lane == other.lane;
}

void release_sequence(const CallOrder::Place& sequence) {
  if (std::exchange(sequence->is_held, false) && has_calls(sequence))
    sequence->queue->release(*sequence);
}

}  // namespace

CallOrder::Place CallOrder::add(const rpc::Request& request, Queue& queue,
                                std::optional<std::uint64_t> lane) {
  forget_idle();
  Sequences& sequences = callers_[{request.caller_key(), request.priority()}];
  Sequence sequence{&queue, lane, false};
  if (sequences.empty()) return sequences.emplace_back(std::make_shared<Sequence>(sequence));
  if (has_calls(sequences.back()) && goes_with(sequence, *sequences.back()))
    return sequences.back();
  if (sequences.size() == 1 && !has_calls(sequences.back())) {
    *sequences.back() = sequence;
    return sequences.back();
  }
  if (sequences.size() == 1) waiting_.push_back(&sequences);
  sequence.is_held = true;
  return sequences.emplace_back(std::make_shared<Sequence>(sequence));
}

void CallOrder::advance() {
  for (Queue* queue : hurried_) queue->set_hurried(false);
  hurried_.clear();
  for (Sequences* sequences : waiting_) advance(*sequences);
  std::erase_if(waiting_, [](const Sequences* sequences) { return sequences->size() == 1; });
}

void CallOrder::advance(Sequences& sequences) {
  for (;;) {
    release_sequence(sequences.front());
    if (sequences.size() == 1 || has_calls(sequences.front())) break;
    sequences.pop_front();
  }
  const Sequence& first = *sequences.front();
  for (auto next = std::next(sequences.begin()); next != sequences.end(); ++next) {
    if (has_calls(*next) && !goes_with(**next, first)) {
      first.queue->set_hurried(true);
      hurried_.push_back(first.queue);
      return;
    }
    release_sequence(*next);
  }
}

// It acts each time that the number of callers has doubled, so it takes constant time per caller.
void CallOrder::forget_idle() {
  constexpr std::size_t kAlwaysKept = 64;
  if (callers_.size() < 2 * std::max(callers_kept_, kAlwaysKept)) return;
  std::erase_if(callers_, [](const auto& caller) {
    return caller.second.size() == 1 && !has_calls(caller.second.front());
  });
  callers_kept_ = callers_.size();
}

}  // namespace oxcart
