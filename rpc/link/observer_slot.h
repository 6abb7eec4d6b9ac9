#pragma once

#include <atomic>
#include <memory>
#include <string_view>

#include "link/call_state.h"
#include "oxcart/base/mutex.h"
#include "oxcart/rpc/observer.h"

namespace oxcart::rpc {

/// Holds a node's observer, if it has one. Any thread may use it.
class ObserverSlot {
 public:
  void set(std::shared_ptr<CallObserver> observer);
  /// For a call that starts now. Null if nobody is to be told of it.
  std::unique_ptr<const CallState::Observation> observe(std::string_view function) const;

 private:
  std::atomic<bool> is_set_{false};  // Spares calls the lock.
  mutable Mutex mutex_;
  std::shared_ptr<CallObserver> observer_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart::rpc
