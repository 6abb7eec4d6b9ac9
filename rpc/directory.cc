#include "directory.h"

namespace oxcart::rpc {

std::shared_ptr<Link> Directory::get(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  if (closed_) throw Error(*closed_);
  if (const auto found = links_.find(name); found != links_.end()) return found->second;
  check_peer_name(name);
  return links_[std::string(name)] = std::make_shared<Link>(hub_, std::string(name));
}

std::optional<std::uint64_t> Directory::instance_of(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  const auto found = links_.find(name);
  return found != links_.end() ? found->second->instance() : std::nullopt;
}

std::vector<std::shared_ptr<Link>> Directory::all() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Link>> links;
  links.reserve(links_.size());
  for (const auto& [name, link] : links_) links.push_back(link);
  return links;
}

NodeStats Directory::stats() const {
  const std::scoped_lock lock(mutex_);
  NodeStats stats = retired_;
  for (const auto& [name, link] : links_) link->report(stats);
  return stats;
}

void Directory::retire_idle() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(links_, [this](const auto& entry) {
    if (!entry.second->retire()) return false;
    entry.second->report(retired_);
    return true;
  });
}

bool Directory::close(const Error& reason) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return false;
  closed_ = reason;
  return true;
}

void Directory::check_open() const {
  const std::scoped_lock lock(mutex_);
  if (closed_) throw Error(*closed_);
}

}  // namespace oxcart::rpc
