#pragma once

#include <cstdint>
#include <functional>
#include <queue>
#include <vector>

namespace oxcart {

/// Gives out the lowest free slot, so that slots stay small and their pages few.
class SlotPool {
 public:
  std::int64_t take() {
    if (free_.empty()) return count_++;
    const std::int64_t slot = free_.top();
    free_.pop();
    return slot;
  }
  void give_back(std::int64_t slot) { free_.push(slot); }
  std::int64_t in_use() const { return count_ - static_cast<std::int64_t>(free_.size()); }

 private:
  std::priority_queue<std::int64_t, std::vector<std::int64_t>, std::greater<>> free_;
  std::int64_t count_ = 0;
};

}  // namespace oxcart
