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
constexpr Duration kSilentAfter = 2500ms;
constexpr Duration kSuspectFor = 1min;
// A host that so many relays have failed in a row does better without them.
constexpr int kMostFailures = 3;
constexpr Duration kWithoutRelaysFor = 10min;
// A fetch is slow once it has taken this long, and this many times as long as another host's.
constexpr Duration kSlowAfter = 1s;
constexpr int kSlowFactor = 4;
// A host that is slow below so many parents in a row is probably slow itself.
constexpr int kMostSlowMoves = 3;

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

void HostTree::on_have(const wire::Have& have) {
  Member& member = members_.at(have.member);
  member.value = {.kind = wire::Source::kOwnHost, .version = have.version, .locator = have.locator};
  Host& host = hosts_.at(member.host);
  if (have.version.serial <= host.last_serial) return;
  if (!is_slow(have.version.serial, have.took) && host.parent && host.parent != kPublisher) {
    host.slow_moves = 0;
    host.stays_until = hosts_.at(*host.parent).suspect_until = {};
  }
  if (host.parent != kPublisher) host.failures = 0;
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

  host.offset = request.offset;
  set_cut_off(key, request.is_cut_off, now);
  if (request.is_relay_lost || !keeps_up_with_parent(host, request.known.serial, now)) {
    if (request.failed_relay != 0) {
      on_failure(host, request, now);
    } else if (is_slow(request.known.serial + 1, std::min(request.waited, now - host.placed))) {
      move_slow(key, now);
    }
  }
  if (is_misplaced(key, now)) detach(host);
  if (request.known.serial > newest_known_) {
    newest_known_ = request.known.serial;
    may_refill_ = true;
  }
  // With one child, the publisher would have no quicker host to tell a slow one by.
  if (may_refill_ && request.known.serial == newest_known_ && publisher_has_room() &&
      depth(key) == 2 && !host.is_suspect(now)) {
    attach(host, kPublisher, now);
  }
  if (!host.parent) attach(host, choose_parent(key, now), now);
  const std::uint64_t source = host.is_cut_off ? best_relay(key, now) : *host.parent;
  if (source == kPublisher) return wire::Source{};
  const std::uint64_t relay = hosts_.at(source).members.front();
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
  if (host.stays(now)) return false;
  if (host.parent == kPublisher) {
    // Those that must stay do not count, or they would drive out the hosts that feed the tree.
    const auto may_move = [now](const auto& other) {
      return other.second.parent == kPublisher && !other.second.stays(now);
    };
    return std::ranges::count_if(hosts_, may_move) > kMostChildren;
  }
  return depth(key).value_or(0) > 2 * static_cast<std::size_t>(std::bit_width(hosts_.size()));
}

std::uint64_t HostTree::choose_parent(std::uint64_t key, TimePoint now) {
  Host& host = hosts_.at(key);
  if (host.failures >= kMostFailures) {
    host.failures = kMostFailures - 1;
    host.stays_until = now + kWithoutRelaysFor;
    return kPublisher;
  }
  // The publisher may have sent its share of this value already, so a host that moves avoids it.
  return !host.last_parent && publisher_has_room() ? kPublisher : best_relay(key, now);
}

std::uint64_t HostTree::best_relay(std::uint64_t key, TimePoint now) const {
  std::optional<std::tuple<bool, bool, bool, std::size_t, std::uint64_t>> best;
  for (const auto& [relay, other] : hosts_) {
    if (relay == kPublisher || relay == key || other.children >= kMostChildren) continue;
    const std::optional<std::size_t> steps = depth(relay);
    const bool is_last = relay == hosts_.at(key).last_parent;
    if (!steps || (is_last && publisher_has_room())) continue;
    bool is_below_suspect = false;
    bool is_descendant = false;
    for (auto at = other.parent; at != kPublisher; at = hosts_.at(*at).parent) {
      is_below_suspect |= hosts_.at(*at).is_suspect(now);
      is_descendant |= at == key;
    }
    if (is_descendant) continue;
    const std::tuple rank(is_last, other.is_suspect(now), is_below_suspect, *steps, relay);
    if (!best || rank < *best) best = rank;
  }
  return best ? std::get<4>(*best) : kPublisher;
}

// The host keeps its children, since the fault may be its parent's.
void HostTree::set_cut_off(std::uint64_t key, bool is_cut_off, TimePoint now) {
  Host& host = hosts_.at(key);
  if (std::exchange(host.is_cut_off, is_cut_off) == is_cut_off) return;
  if (is_cut_off && host.parent) hosts_.at(*host.parent).suspect_until = now + kSuspectFor;
  attach(host, is_cut_off ? kPublisher : best_relay(key, now), now);
}

bool HostTree::publisher_has_room() const { return hosts_.at(kPublisher).children < kMostChildren; }

void HostTree::attach(Host& host, std::uint64_t parent, TimePoint now) {
  detach(host);
  host.placed = now;
  host.parent = parent;
  ++hosts_.at(parent).children;
}

void HostTree::detach(Host& host) {
  if (!host.parent) return;
  --hosts_.at(*host.parent).children;
  if (host.parent == kPublisher) may_refill_ = false;
  host.last_parent = std::exchange(host.parent, std::nullopt);
}

void HostTree::detach_children(std::uint64_t key) {
  for (auto& [other, host] : hosts_) {
    if (host.parent == key) detach(host);
  }
}

// Then the fault lies further up, and mending it there mends the whole subtree.
bool HostTree::keeps_up_with_parent(const Host& host, std::uint64_t known, TimePoint now) const {
  if (!host.parent || host.parent == kPublisher) return false;
  const Host& parent = hosts_.at(*host.parent);
  return now <= parent.heard + kSilentAfter && parent.last_serial <= known &&
         parent.offset <= host.offset;
}

void HostTree::on_failure(Host& host, const wire::Route& request, TimePoint now) {
  ++host.failures;
  if (!host.parent || host.parent != host_of(request.failed_relay)) return;
  Host& parent = hosts_.at(*host.parent);
  parent.suspect_until = now + kSuspectFor;
  // One that has stopped fetching loses its place, so that nobody is put below it.
  if (parent.last_serial <= request.known.serial && now > parent.heard + kSilentAfter) {
    detach(parent);
  }
  detach(host);
}

bool HostTree::is_slow(std::uint64_t serial, Duration took) const {
  const auto was_quicker = [&](const auto& other) {
    return other.second.last_serial >= serial && other.second.last_took < took / kSlowFactor;
  };
  return took >= kSlowAfter && std::ranges::any_of(hosts_, was_quicker);
}

// The fault may be the host's or its parent's, so it leaves both its parent and its children.
void HostTree::move_slow(std::uint64_t key, TimePoint now) {
  Host& host = hosts_.at(key);
  host.suspect_until = now + kSuspectFor;
  detach_children(key);
  if (host.stays(now) || !host.parent) return;
  hosts_.at(*host.parent).suspect_until = now + kSuspectFor;
  if (++host.slow_moves >= kMostSlowMoves) host.stays_until = now + kSuspectFor;
  detach(host);
}

}  // namespace oxcart
