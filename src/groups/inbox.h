#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/promise.h"

namespace oxcart {

/// Where what members send meets those who wait for it, in either order. Any thread may use it.
class Inbox {
 public:
  /// It is called twice for each label: to settle the promise, and to wait on it.
  std::shared_ptr<Promise> meet(std::string_view label) {
    const std::scoped_lock lock(mutex_);
    if (auto waiting = promises_.extract(std::string(label))) return std::move(waiting.mapped());
    auto promise = std::make_shared<Promise>();
    if (closed_) {
      promise->settle(*closed_);
    } else {
      promises_.emplace(label, promise);
    }
    return promise;
  }

  void close(const rpc::Error& error) {
    const std::scoped_lock lock(mutex_);
    closed_ = error;
    for (const auto& [label, promise] : promises_) promise->settle(error);
    promises_.clear();
  }

 private:
  std::mutex mutex_;
  std::map<std::string, std::shared_ptr<Promise>> promises_;
  std::optional<rpc::Error> closed_;
};

}  // namespace oxcart
