#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "oxcart/base/mutex.h"
#include "runtime/promise.h"

namespace oxcart {

/// Matches the messages that members post with those who wait for them, whichever comes first. Any
/// thread may use it.
class Inbox {
 public:
  /// It is called twice for each label: once to settle the promise, and once to wait on it.
  std::shared_ptr<Promise> promise_for(std::string_view label) {
    const Lock lock(mutex_);
    if (auto waiting = promises_.extract(std::string(label))) return std::move(waiting.mapped());
    auto promise = std::make_shared<Promise>();
    if (closed_) {
      promise->settle(*closed_);
    } else {
      promises_.emplace(label, promise);
    }
    return promise;
  }

  /// Fails all present and future waits.
  void close(const rpc::Error& error) {
    Lock lock(mutex_);
    closed_ = error;
    const auto promises = std::exchange(promises_, {});
    lock.unlock();
    for (const auto& [label, promise] : promises) promise->settle(error);
  }

 private:
  Mutex mutex_;
  std::map<std::string, std::shared_ptr<Promise>> promises_ OXCART_GUARDED_BY(mutex_);
  std::optional<rpc::Error> closed_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart
