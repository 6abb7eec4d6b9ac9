#pragma once

#include <cstddef>
#include <set>
#include <string>
#include <utility>

#include "oxcart/base/mutex.h"

namespace oxcart {

/// The containers in one function's results whose length has been seen not to follow the batch's.
/// They are records, as `return width, height` is, even in a batch that has their length.
class KnownRecords {
 public:
  void add(std::string path, std::size_t length) {
    const Lock lock(mutex_);
    if (records_.size() < kMostRecords) records_.emplace(std::move(path), length);
  }

  bool contains(std::string path, std::size_t length) const {
    const Lock lock(mutex_);
    return records_.contains({std::move(path), length});
  }

 private:
  static constexpr std::size_t kMostRecords = 256;  // A handler may keep making new paths.

  mutable Mutex mutex_;
  std::set<std::pair<std::string, std::size_t>> records_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart
