#pragma once

#include <cstddef>
#include <unordered_map>
#include <utility>

#include "oxcart/rpc/recycling.h"
#include "protocol/frame.h"

namespace oxcart::rpc {

/// Calls by id. Finding the newest takes no search, so a caller that waits for each reply costs no
/// hash.
template <typename T>
class CallMap {
  using Entries = std::unordered_map<CallId, T, std::hash<CallId>, std::equal_to<>,
                                     Recycling<std::pair<const CallId, T>>>;

 public:
  using Iterator = typename Entries::iterator;

  CallMap() = default;
  CallMap(const CallMap&) = delete;
  CallMap& operator=(const CallMap&) = delete;

  /// Returns false if the id is taken.
  bool add(CallId id, T&& call) {
    const auto [entry, is_new] = entries_.try_emplace(id, std::move(call));
    newest_ = entry;
    return is_new;
  }

  Iterator find(CallId id) {
    return newest_ != end() && newest_->first == id ? newest_ : entries_.find(id);
  }

  void erase(Iterator entry) {
    if (entry == newest_) newest_ = end();
    entries_.erase(entry);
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
};

}  // namespace oxcart::rpc
