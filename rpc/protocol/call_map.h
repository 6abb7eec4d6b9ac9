#pragma once

#include <cstddef>
#include <unordered_map>
#include <utility>

#include "protocol/frame.h"

namespace oxcart::rpc {

/// Calls by id. The memory of the one that ended last serves the next, and finding the newest takes
/// no search, so a caller that waits for each reply costs neither an allocation nor a hash.
template <typename T>
class CallMap {
  using Entries = std::unordered_map<CallId, T>;

 public:
  using Iterator = typename Entries::iterator;

  CallMap() = default;
  CallMap(const CallMap&) = delete;
  CallMap& operator=(const CallMap&) = delete;

  /// Returns false if the id is taken.
  bool add(CallId id, T call) {
    if (!spare_) {
      const auto [entry, is_new] = entries_.try_emplace(id, std::move(call));
      newest_ = entry;
      return is_new;
    }
    spare_.key() = id;
    spare_.mapped() = std::move(call);
    const auto [entry, is_new, refused] = entries_.insert(std::move(spare_));
    newest_ = entry;
    return is_new;
  }

  Iterator find(CallId id) {
    return newest_ != end() && newest_->first == id ? newest_ : entries_.find(id);
  }

  void erase(Iterator entry) {
    if (entry == newest_) newest_ = end();
    spare_ = entries_.extract(entry);
    spare_.mapped() = {};
  }
  void clear() {
    entries_.clear();
    newest_ = end();
  }

  std::size_t size() const { return entries_.size(); }
  bool empty() const { return entries_.empty(); }
  Iterator begin() { return entries_.begin(); }
  Iterator end() { return entries_.end(); }
  auto begin() const { return entries_.begin(); }
  auto end() const { return entries_.end(); }

 private:
  Entries entries_;
  Iterator newest_ = entries_.end();
  typename Entries::node_type spare_;
};

}  // namespace oxcart::rpc
