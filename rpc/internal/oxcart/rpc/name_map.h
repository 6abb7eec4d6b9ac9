#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <string_view>
#include <unordered_map>

namespace oxcart::rpc {

/// A hash map that is searched by `string_view`, and tries the entry that it found last before it
/// hashes, without which an empty call takes 5% more instructions. So even `find` writes to it.
/// Entries stay where they are until they are erased.
template <typename T>
class NameMap {
 public:
  using Entry = std::pair<const std::string, T>;

  NameMap() = default;
  NameMap(const NameMap&) = delete;
  NameMap& operator=(const NameMap&) = delete;

  /// Null if there is none.
  Entry* find(std::string_view name) { return look_up(name); }
  const Entry* find(std::string_view name) const { return look_up(name); }

  Entry& find_or_add(std::string_view name) {
    Entry* const found = find(name);
    return found != nullptr ? *found : *entries_.try_emplace(std::string(name)).first;
  }

  /// `name` may be the entry's own.
  void erase(std::string_view name) {
    last_ = nullptr;
    if (const auto found = entries_.find(name); found != entries_.end()) entries_.erase(found);
  }
  void clear() {
    last_ = nullptr;
    entries_.clear();
  }

  std::size_t size() const { return entries_.size(); }
  auto begin() { return entries_.begin(); }
  auto end() { return entries_.end(); }
  auto begin() const { return entries_.cbegin(); }
  auto end() const { return entries_.cend(); }

 private:
  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  Entry* look_up(std::string_view name) const {
    if (last_ != nullptr && last_->first == name) return last_;
    const auto found = entries_.find(name);
    return last_ = found != entries_.end() ? &*found : nullptr;
  }

  mutable std::unordered_map<std::string, T, Hash, std::equal_to<>> entries_;
  mutable Entry* last_ = nullptr;
};

}  // namespace oxcart::rpc
