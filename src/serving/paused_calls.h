#pragma once

#include <unordered_map>
#include <utility>
#include <vector>

#include "oxcart/rpc/request.h"

namespace oxcart {

/// Where calls wait, out of their queue's way, while their flow is paused or `CallOrder` holds
/// them. The pool's lock guards it.
template <typename Call, typename Key = rpc::Flow>
class PausedCalls {
 public:
  /// A flow that has just resumed still counts, so that its calls keep their order.
  bool is_for(const rpc::Request& request) const {
    return request.flow().is_paused() || (size_ > 0 && calls_.contains(&request.flow()));
  }

  /// `call` keeps `key` alive.
  void add(const Key& key, Call call) {
    calls_[&key].push_back(std::move(call));
    ++size_;
  }

  /// Gives the calls of `key` to `requeue`.
  template <typename Requeue>
  void release(const Key& key, const Requeue& requeue) {
    const auto found = calls_.extract(&key);
    if (!found) return;
    size_ -= found.mapped().size();
    for (Call& call : found.mapped()) requeue(std::move(call));
  }

  /// Gives the calls of the flows that have resumed to `requeue`.
  template <typename Requeue>
  void release(const Requeue& requeue) {
    for (auto next = calls_.begin(); next != calls_.end();) {
      const rpc::Flow& flow = *(next++)->first;
      if (!flow.is_paused()) release(flow, requeue);
    }
  }

  template <typename IsOver>
  void remove_if(const IsOver& is_over) {
    for (auto& [key, calls] : calls_) size_ -= std::erase_if(calls, is_over);
    std::erase_if(calls_, [](const auto& entry) { return entry.second.empty(); });
  }

  std::size_t size() const { return size_; }

 private:
  std::unordered_map<const Key*, std::vector<Call>> calls_;
  std::size_t size_ = 0;
};

}  // namespace oxcart
