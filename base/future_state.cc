#include "oxcart/base/future_state.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "oxcart/base/weak_callback.h"

namespace oxcart {
namespace {

bool has_lost_its_owner(const FutureState::Callback& callback) {
  const auto* const weak = callback.target<WeakCallback>();
  return weak != nullptr && weak->owner.expired();
}

}  // namespace

void FutureState::on_done(Callback callback) {
  Lock lock(mutex_);
  if (!done()) {
    if (callbacks_.size() == callbacks_.capacity()) std::erase_if(callbacks_, has_lost_its_owner);
    return callbacks_.push_back(std::move(callback));
  }
  lock.unlock();
  callback();
}

void FutureState::move_callbacks(std::vector<Callback>& due) {
  std::ranges::move(callbacks_, std::back_inserter(due));
  callbacks_.clear();
}

}  // namespace oxcart
