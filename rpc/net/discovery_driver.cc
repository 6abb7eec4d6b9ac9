#include "net/discovery_driver.h"

#include <fmt/format.h>

#include <set>

namespace oxcart::rpc {

void DiscoveryDriver::check_links() {
  for (auto& [key, dialler] : diallers_) dialler.check_link();
}

void DiscoveryDriver::follow(Directory::Reports& reports) {
  Discovery::Names wanted;
  for (const auto& [link, report] : reports) {
    if (report.is_wanted && link->name() != admission_.own().name) wanted.insert(link->name());
  }
  discovery_.want(std::move(wanted));
  for (auto& [link, report] : reports) {
    if (report.is_neighbour) update_neighbour(link->name(), report);
  }
  send_notices();
  update_diallers(reports);
}

void DiscoveryDriver::update_diallers(const Directory::Reports& reports) {
  const std::vector<Discovery::Candidate> candidates = discovery_.candidates();
  if (candidates.empty() && diallers_.empty()) return;
  Discovery::Names linked;
  for (const auto& [link, report] : reports) {
    if (report.is_up) linked.insert(link->name());
  }
  std::set<std::pair<Expectation, std::string>> pursued;
  for (const auto& [name, address] : candidates) {
    if (linked.contains(name) || pursued.size() >= admission_.own().limits.max_connections)
      continue;
    // Or an insecure neighbour would open this peer to every host that can reach that one.
    const Expectation expected{name, !discovery_.is_only_invited_from_this_host(name)};
    const auto& key = *pursued.emplace(expected, address.to_string()).first;
    diallers_.try_emplace(key, loop_, admission_, address, expected);
  }
  std::erase_if(diallers_, [&pursued](const auto& entry) {
    return !pursued.contains(entry.first) && !entry.second.has_stream();
  });
}

void DiscoveryDriver::update_neighbour(const std::string& name, Destination::SweepReport& report) {
  if (report.stream == 0) {
    if (streams_.erase(name) > 0) discovery_.on_unlinked(name);
    return;
  }
  if (std::exchange(streams_[name], report.stream) != report.stream) {
    discovery_.on_linked(name, report.host);
  }
  for (Notice& notice : report.notices) discovery_.on_notice(name, std::move(notice));
}

void DiscoveryDriver::send_notices() {
  for (const auto& [name, notice] : discovery_.take_notices()) {
    if (const auto link = directory_.find(name)) link->send_notice(streams_.at(name), notice);
  }
}

std::string DiscoveryDriver::describe_search(const std::string& pattern) const {
  std::string text = discovery_.describe_search(pattern);
  for (const auto& [key, dialler] : diallers_) {
    if (!matches(pattern, key.first.name)) continue;
    text += fmt::format("{}'{}' was found at {}", text.empty() ? "" : "; ", key.first.name,
                        dialler.status());
  }
  return text;
}

}  // namespace oxcart::rpc
