#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "oxcart/base/mutex.h"
#include "oxcart/stats.h"

namespace oxcart {

/// The counts that a peer's publisher and subscribers share. Any thread may use it.
class TopicMeter {
 public:
  void add(const std::string& topic, std::uint64_t TopicStats::* count, std::uint64_t more = 1) {
    const Lock lock(mutex_);
    stats_[topic].*count += more;
  }

  std::map<std::string, TopicStats> read() {
    const Lock lock(mutex_);
    return stats_;
  }

 private:
  Mutex mutex_;
  std::map<std::string, TopicStats> stats_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart
