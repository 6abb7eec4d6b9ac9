#include "link/supervision.h"

#include "protocol/names.h"

namespace oxcart::rpc {

void Supervision::add(const std::string& group, std::span<const std::string> replicas,
                      bool is_routed) {
  check_pattern(group);
  for (const std::string& replica : replicas) check_peer_name(replica);
  const Lock lock(mutex_);
  entries_.find_or_add(group).second = {group, is_routed};
  for (const std::string& name : replicas) entries_.find_or_add(name).second = {group, is_routed};
  is_used_ = true;
}

void Supervision::set_last_exit(std::string_view replica, const std::string& cause) {
  const Lock lock(mutex_);
  auto* const found = entries_.find(replica);
  if (found == nullptr) return;
  found->second.last_exit = entries_.find(found->second.group)->second.last_exit = cause;
}

void Supervision::end(std::string_view name, const Error& reason) {
  const Lock lock(mutex_);
  if (auto* const found = entries_.find(name)) found->second.end = reason;
}

bool Supervision::has(std::string_view name) const {
  if (!is_used_.load()) return false;
  const Lock lock(mutex_);
  return entries_.find(name) != nullptr;
}

bool Supervision::has_ended(std::string_view name) const {
  const Lock lock(mutex_);
  const auto* const found = entries_.find(name);
  return found != nullptr && found->second.end.has_value();
}

bool Supervision::look_up_route(std::string_view name) const {
  const Lock lock(mutex_);
  const auto* const found = entries_.find(name);
  if (found == nullptr) return false;
  if (const std::optional<Error>& reason = found->second.end) throw Error(*reason);
  return found->second.is_routed;
}

bool Supervision::matches(const std::string& pattern, const std::string& name) const {
  const Lock lock(mutex_);
  const auto* const found = entries_.find(name);
  return found != nullptr ? pattern == name || pattern == found->second.group
                          : rpc::matches(pattern, name);
}

std::string Supervision::last_exit(std::string_view name) const {
  const Lock lock(mutex_);
  const auto* const found = entries_.find(name);
  return found != nullptr ? found->second.last_exit : std::string();
}

}  // namespace oxcart::rpc
