#include "link/observer_slot.h"

#include <string>
#include <utility>

#include "oxcart/rpc/names.h"

namespace oxcart::rpc {

void ObserverSlot::set(std::shared_ptr<CallObserver> observer) {
  const Lock lock(mutex_);
  observer_.swap(observer);
  is_set_ = observer_ != nullptr;
}

// Not inlined, so that `make counters` can weigh it by its name.
[[gnu::noinline]] std::unique_ptr<const CallState::Observation> ObserverSlot::observe(
    std::string_view function) const {
  if (!is_set_.load(std::memory_order_relaxed) || is_reserved(function)) return nullptr;
  const Lock lock(mutex_);
  if (!observer_) return nullptr;
  return std::make_unique<const CallState::Observation>(
      CallState::Observation{observer_, std::string(function), Clock::now()});
}

}  // namespace oxcart::rpc
