#pragma once

#include <atomic>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "oxcart/base/mutex.h"
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/name_map.h"

namespace oxcart::rpc {

/// What a node has been told of the peers whose processes its owner starts: see `Node::supervise`.
/// Any thread may use it, and no other lock is taken under its own.
class Supervision {
 public:
  void add(const std::string& group, std::span<const std::string> replicas, bool is_routed);
  /// It is the last of the replica's group too.
  void set_last_exit(std::string_view replica, const std::string& cause);
  void end(std::string_view name, const Error& reason);

  bool has(std::string_view name) const;
  bool has_ended(std::string_view name) const;
  /// These two throw the reason if it has ended.
  bool is_routed(std::string_view name) const { return is_used_.load() && look_up_route(name); }
  void check_not_ended(std::string_view name) const { is_routed(name); }
  /// A supervised peer matches its group and its own name, and no other pattern.
  bool matches(const std::string& pattern, const std::string& name) const;
  /// Empty if there has been none.
  std::string last_exit(std::string_view name) const;

 private:
  struct Entry {
    std::string group;
    bool is_routed = false;
    std::string last_exit{};
    std::optional<Error> end{};
  };

  bool look_up_route(std::string_view name) const;

  std::atomic<bool> is_used_{false};
  mutable Mutex mutex_;
  NameMap<Entry> entries_ OXCART_GUARDED_BY(mutex_);  // Of groups and of replicas.
};

}  // namespace oxcart::rpc
