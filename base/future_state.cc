#include "oxcart/base/future_state.h"

#include <algorithm>
#include <iterator>
#include <utility>

namespace oxcart {

void FutureState::on_done(Callback callback) {
  Lock lock(mutex_);
  if (!done()) return callbacks_.push_back(std::move(callback));
  lock.unlock();
  callback();
}

void FutureState::move_callbacks(std::vector<Callback>& due) {
  std::ranges::move(callbacks_, std::back_inserter(due));
  callbacks_.clear();
}

}  // namespace oxcart
