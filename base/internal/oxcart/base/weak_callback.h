#pragma once

#include <functional>
#include <memory>

namespace oxcart {

/// A callback for `FutureState::on_done` that lasts only as long as its owner. A future drops those
/// whose owners have gone, so waits that give up do not pile up on it.
struct WeakCallback {
  void operator()() const {
    if (const std::shared_ptr<void> kept = owner.lock()) run();
  }

  std::weak_ptr<void> owner;
  std::function<void()> run;
};

}  // namespace oxcart
