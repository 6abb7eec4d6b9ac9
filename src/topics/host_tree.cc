#include "topics/host_tree.h"

#include <algorithm>
#include <bit>
#include <chrono>
#include <tuple>
#include <utility>

namespace oxcart {
namespace {

using namespace std::chrono_literals;

constexpr int kMostChildren = 2;
// A member that is fetching asks for its route each second.
constexpr Duration kSilentAfter = 3s;
constexpr Duration kSuspectFor = 1min;
// A host that so many relays have failed in a row is probably cut off from all of them.
constexpr int kMostFailures = 3;
constexpr Duration kWithoutRelaysFor = 10min;
// A fetch is slow once it has taken this long, and this many times as long as another host's.
constexpr Duration kSlowAfter = 1s;
constexpr int kSlowFactor = 4;

}  // namespace

void HostTree::join(std::uint64_t member, std::uint64_t host, std::string peer) {
  members_.emplace(member, Member{host, std::move(peer)});
  hosts_[host].members.push_back(member);
}

std::optional<std::uint64_t> HostTree::host_of(std::uint64_t member) const {
  const auto found = members_.find(member);
  return found == members_.end() ? std::nullopt : std::optional(found->second.host);
}

void HostTree::leave(std::uint64_t member) {
  const std::uint64_t key = members_.at(member).host;
  members_.erase(member);
  Host& host = hosts_.at(key);
  std::erase(host.members, member);
  if (!host.members.empty()) return;
  detach(host);
  detach_children(key);
  hosts_.erase(key);
}

void HostTree::on_have(const wire::Have& have, TimePoint now) {
  Member& member = members_.at(have.member);
  member.value = {.kind = wire::Source::kOwnHost, .version = have.version, .locator = have.locator};
  Host& host = hosts_.at(member.host);
  if (have.version.serial <= host.last_serial) return;
  if (host.parent != kPublisher) host.failures = 0;
  move_if_slow(member.host, have.version.serial, have.took, now);
  host.last_serial = have.version.serial;
  host.last_took = have.took;
}

std::optional<wire::Source> HostTree::route(const wire::Route& request, TimePoint now) {
  const std::uint64_t key = members_.at(request.member).host;
  Host& host = hosts_.at(key);
  const auto serial_of = [this](std::uint64_t id) { return members_.at(id).value.version.serial; };
  const std::uint64_t newest = std::ranges::max(host.members, {}, serial_of);
  if (serial_of(newest) > request.known.serial) return members_.at(newest).value;

  if (host.members.front() != request.member) {
    if (request.waited < kSilentAfter || now < host.heard + kSilentAfter) return std::nullopt;
    std::swap(host.members.front(), *std::ranges::find(host.members, request.member));
  }
  host.heard = now;
  if (!has_relays_) return wire::Source{};

  if (request.failed_relay != 0) {
    on_failure(host, request.failed_relay, now);
  } else {
    move_if_slow(key, request.known.serial + 1, request.waited, now);
  }
  if (is_misplaced(key, now)) detach(host);
  if (!host.parent) place(host, now);
  if (host.parent == kPublisher) return wire::Source{};
  const std::uint64_t relay = hosts_.at(*host.parent).members.front();
  return wire::Source{
      .kind = wire::Source::kRelay, .peer = members_.at(relay).peer, .member = relay};
}

std::optional<std::size_t> HostTree::depth(std::uint64_t key) const {
  std::size_t steps = 0;
  for (std::optional at = key; at != kPublisher; at = hosts_.at(*at).parent, ++steps) {
    if (!at) return std::nullopt;
  }
  return steps;
}

// Repairs leave the publisher with too many children, or the tree too deep.
bool HostTree::is_misplaced(std::uint64_t key, TimePoint now) const {
  const Host& host = hosts_.at(key);
  if (now < host.stays_until) return false;
  if (host.parent == kPublisher) return hosts_.at(kPublisher).children > kMostChildren;
  return depth(key).value_or(0) > 2 * static_cast<std::size_t>(std::bit_width(hosts_.size()));
}

// The host has no parent, so none of its own descendants has a depth, and no cycle can form.
void HostTree::place(Host& host, TimePoint now) {
  // The publisher may have sent its share of this value already, so a host that moves avoids it.
  const bool is_new = !host.last_parent && hosts_.at(kPublisher).children < kMostChildren;
  std::optional<std::tuple<bool, bool, std::size_t, std::uint64_t>> best;
  if (host.failures >= kMostFailures) {
    host.failures = kMostFailures - 1;
    host.stays_until = host.suspect_until = now + kWithoutRelaysFor;
  } else if (!is_new) {
    for (const auto& [key, other] : hosts_) {
      if (key == kPublisher || other.children >= kMostChildren) continue;
      const std::optional<std::size_t> steps = depth(key);
      if (!steps) continue;
      const std::tuple rank(key == host.last_parent, now < other.suspect_until, *steps, key);
      if (!best || rank < *best) best = rank;
    }
  }
  host.parent = best ? std::get<3>(*best) : kPublisher;
  ++hosts_.at(*host.parent).children;
}

void HostTree::detach(Host& host) {
  if (!host.parent) return;
  --hosts_.at(*host.parent).children;
  host.last_parent = std::exchange(host.parent, std::nullopt);
}

void HostTree::detach_children(std::uint64_t key) {
  for (auto& [other, host] : hosts_) {
    if (host.parent == key) detach(host);
  }
}

// The relay loses its place too, so that nobody is put below it until it shows that it lives.
void HostTree::on_failure(Host& host, std::uint64_t relay, TimePoint now) {
  ++host.failures;
  if (!host.parent || host.parent != host_of(relay)) return;
  Host& parent = hosts_.at(*host.parent);
  parent.suspect_until = std::max(parent.suspect_until, now + kSuspectFor);
  detach(parent);
  detach(host);
}

// Nobody can tell whether the host or its parent is at fault, so it leaves both ends.
void HostTree::move_if_slow(std::uint64_t key, std::uint64_t serial, Duration took, TimePoint now) {
  Host& host = hosts_.at(key);
  if (!has_relays_ || took < kSlowAfter || now < host.stays_until || !host.parent) return;
  const auto was_quicker = [&](const auto& other) {
    return other.second.last_serial >= serial && other.second.last_took < took / kSlowFactor;
  };
  if (std::ranges::none_of(hosts_, was_quicker)) return;
  Host& parent = hosts_.at(*host.parent);
  host.stays_until = host.suspect_until = now + kSuspectFor;
  parent.suspect_until = std::max(parent.suspect_until, host.suspect_until);
  detach(host);
  detach_children(key);
}

}  // namespace oxcart
