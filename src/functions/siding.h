#pragma once

#include <unordered_map>
#include <utility>
#include <vector>

#include "oxcart/rpc/request.h"

namespace oxcart {

/// Where calls wait, out of their queue's way, while their flow is paused. The pool's lock guards
/// it.
template <typename Call>
class Siding {
 public:
  /// A flow that has just resumed still counts, so that its calls keep their order.
  bool is_for(const rpc::Request& request) const {
    return request.flow().is_paused() || (size_ > 0 && flows_.contains(&request.flow()));
  }

  /// `call` keeps `request` alive.
  void add(const rpc::Request& request, Call call) {
    flows_[&request.flow()].push_back(std::move(call));
    ++size_;
  }

  /// Gives the calls of the flows that have resumed to `requeue`.
  template <typename Requeue>
  void release(const Requeue& requeue) {
    for (auto flow = flows_.begin(); flow != flows_.end();) {
      if (flow->first->is_paused()) {
        ++flow;
        continue;
      }
      size_ -= flow->second.size();
      for (Call& call : flow->second) requeue(std::move(call));
      flow = flows_.erase(flow);
    }
  }

  template <typename IsOver>
  void remove_if(const IsOver& is_over) {
    for (auto& [flow, calls] : flows_) size_ -= std::erase_if(calls, is_over);
    std::erase_if(flows_, [](const auto& flow) { return flow.second.empty(); });
  }

  std::size_t size() const { return size_; }

 private:
  std::unordered_map<const rpc::Flow*, std::vector<Call>> flows_;
  std::size_t size_ = 0;
};

}  // namespace oxcart
