#include "protocol/discovery.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "protocol/names.h"

namespace oxcart::rpc {
namespace {

using Kind = Notice::Kind;

bool matches_any(const Discovery::Names& patterns, const std::string& name) {
  return std::ranges::any_of(patterns, [&](const auto& pattern) { return matches(pattern, name); });
}

// Puts the addresses that were heard from `host` in this host's terms.
std::vector<Address> heard_from(const std::string& host, std::vector<Address> addresses) {
  if (host.empty()) return addresses;
  std::erase_if(addresses, [](const Address& address) { return address.is_host_local(); });
  for (Address& address : addresses) {
    if (address.is_wildcard()) address.host = host;
  }
  return addresses;
}

}  // namespace

void Discovery::announce(const Address& address) {
  if (addresses_.size() == Notice::kMaxAddresses) addresses_.erase(addresses_.begin());
  addresses_.push_back(address);
  tell_all({Kind::kListening, {}, addresses_});
}

void Discovery::want(Names patterns) {
  if (patterns.size() > kMaxSeeks) {
    patterns.erase(std::next(patterns.begin(), kMaxSeeks), patterns.end());
  }
  if (patterns == wanted_) return;
  const Names before = std::exchange(wanted_, std::move(patterns));
  for (const std::string& pattern : before) {
    if (!wanted_.contains(pattern)) tell_all({Kind::kUnseek, pattern});
  }
  for (const std::string& pattern : wanted_) {
    if (!before.contains(pattern)) tell_all({Kind::kSeek, pattern});
  }
  for (auto& [name, neighbour] : neighbours_) {
    std::erase_if(neighbour.introductions, [this](const auto& introduction) {
      return !introduction.second.is_invitation && !is_wanted(introduction.first);
    });
  }
}

void Discovery::on_linked(const std::string& name, std::string host) {
  on_unlinked(name);
  auto& neighbour = *neighbours_.emplace(name, Neighbour{std::move(host)}).first;
  if (!addresses_.empty()) notices_.push_back({name, {Kind::kListening, {}, addresses_}});
  for (const std::string& pattern : wanted_) notices_.push_back({name, {Kind::kSeek, pattern}});
  introduce_to_seekers(neighbour);
}

void Discovery::on_unlinked(const std::string& name) {
  if (neighbours_.erase(name) == 0) return;
  std::erase_if(notices_, [&name](const auto& dispatch) { return dispatch.first == name; });
  for (auto& [other, neighbour] : neighbours_) {
    if (neighbour.told_of.erase(name) > 0) notices_.push_back({other, {Kind::kGone, name}});
  }
}

void Discovery::on_notice(const std::string& from, Notice notice) {
  const auto entry = neighbours_.find(from);
  if (entry == neighbours_.end()) return;
  Neighbour& neighbour = entry->second;
  std::vector<Address> addresses = heard_from(neighbour.host, std::move(notice.addresses));
  switch (notice.kind) {
    case Kind::kListening:
      neighbour.addresses = std::move(addresses);
      introduce_to_seekers(*entry);
      for (const std::string& pattern : neighbour.seeks) answer_seek(*entry, pattern);
      break;
    case Kind::kSeek:
      if (neighbour.seeks.size() < kMaxSeeks && neighbour.seeks.insert(notice.name).second) {
        answer_seek(*entry, notice.name);
      }
      break;
    case Kind::kUnseek:
      neighbour.seeks.erase(notice.name);
      break;
    case Kind::kFound:
    case Kind::kSought: {
      const auto known = neighbour.introductions.extract(notice.name);
      const bool invited = notice.kind == Kind::kSought || (known && known.mapped().is_invitation);
      if ((invited || is_wanted(notice.name)) && neighbour.introductions.size() < kMaxCandidates) {
        neighbour.introductions[notice.name] = {std::move(addresses), invited};
      }
      break;
    }
    case Kind::kGone:
      neighbour.introductions.erase(notice.name);
      break;
    case Kind::kDraining:
      break;
  }
}

bool Discovery::Neighbour::can_dial(const Neighbour& other) const {
  return !heard_from(host, other.addresses).empty();
}

bool Discovery::is_wanted(const std::string& name) const { return matches_any(wanted_, name); }

void Discovery::answer_seek(Neighbours::value_type& seeker, const std::string& pattern) {
  if (!is_glob(pattern)) {
    const auto found = neighbours_.find(pattern);
    if (found != neighbours_.end()) introduce(seeker, *found);
    return;
  }
  for (auto& other : neighbours_) {
    if (matches(pattern, other.first)) introduce(seeker, other);
  }
}

void Discovery::introduce_to_seekers(Neighbours::value_type& sought) {
  for (auto& seeker : neighbours_) {
    if (matches_any(seeker.second.seeks, sought.first)) introduce(seeker, sought);
  }
}

void Discovery::introduce(Neighbours::value_type& seeker, Neighbours::value_type& sought) {
  if (&seeker == &sought) return;
  tell(seeker, Kind::kFound, sought);
  if (!seeker.second.can_dial(sought.second) && sought.second.can_dial(seeker.second)) {
    tell(sought, Kind::kSought, seeker);
  }
}

void Discovery::tell(Neighbours::value_type& to, Kind kind, const Neighbours::value_type& about) {
  to.second.told_of.insert(about.first);
  notices_.push_back({to.first, {kind, about.first, about.second.addresses}});
}

void Discovery::tell_all(const Notice& notice) {
  for (const auto& [name, neighbour] : neighbours_) notices_.emplace_back(name, notice);
}

std::vector<Discovery::Candidate> Discovery::candidates() const {
  std::vector<Candidate> candidates;
  for (const auto& [teller, neighbour] : neighbours_) {
    for (const auto& [name, introduction] : neighbour.introductions) {
      if (name == own_name_) continue;
      for (Address address : introduction.addresses) {
        // A wildcard that is left came from this host.
        if (address.is_wildcard()) address.host = address.host == "::" ? "::1" : "127.0.0.1";
        candidates.push_back({name, std::move(address)});
      }
    }
  }
  return candidates;
}

bool Discovery::is_only_invited_from_this_host(const std::string& name) const {
  return !is_wanted(name) && std::ranges::none_of(neighbours_, [&name](const auto& entry) {
    return !entry.second.host.empty() && entry.second.introductions.contains(name);
  });
}

std::string Discovery::describe_search(const std::string& pattern) const {
  bool is_known = false;
  for (const auto& [teller, neighbour] : neighbours_) {
    for (const auto& [name, introduction] : neighbour.introductions) {
      if (!matches(pattern, name)) continue;
      is_known = true;
      if (!introduction.addresses.empty()) continue;
      return fmt::format(
          "'{}' knows '{}', but no address that reaches it from here: it must listen, with "
          "advertise if need be",
          teller, name);
    }
  }
  if (is_known || neighbours_.empty()) return {};
  return fmt::format("no neighbour knows of it, of {} asked", neighbours_.size());
}

}  // namespace oxcart::rpc
