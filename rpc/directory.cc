#include "directory.h"

#include <algorithm>

#include "protocol/names.h"

namespace oxcart::rpc {
namespace {

using namespace std::chrono_literals;

// Replicas that come or go are followed for so long after the last call to their glob.
constexpr Duration kGlobKeptFor = 10min;
// Calls that waited for a first match wait so much longer, or that one would get them all.
constexpr Duration kMoreMatchesWithin = 20ms;

}  // namespace

std::shared_ptr<Link> Directory::get(std::string_view name) {
  const std::scoped_lock lock(mutex_);
  if (closed_) throw Error(*closed_);
  if (const auto* found = links_.find(name)) return found->second;
  if (is_glob(name)) return route(name);
  check_peer_name(name);
  auto link = std::make_shared<Link>(hub_, std::string(name));
  for (auto& [pattern, glob] : globs_) {
    if (name != hub_->options.name && matches(pattern, link->name())) glob.matches.push_back(link);
  }
  return links_.find_or_add(name).second = link;
}

std::shared_ptr<Link> Directory::route(std::string_view pattern) {
  auto* found = globs_.find(pattern);
  if (found == nullptr) {
    check_pattern(pattern);
    auto waiting = std::make_shared<Link>(hub_, std::string(pattern));
    found = &globs_.find_or_add(pattern);
    found->second.waiting = std::move(waiting);
    for (const auto& [name, link] : links_) {
      if (name != hub_->options.name && matches(found->first, name)) {
        found->second.matches.push_back(link);
      }
    }
    hub_->sweep_soon();
  }
  Glob& glob = found->second;
  glob.last_used = Clock::now();
  if (glob.waiting->has_backlog()) return glob.waiting;
  if (std::shared_ptr<Link> match = least_loaded(glob, glob.last_used)) return match;
  glob.waiting->divert(false);
  return glob.waiting;
}

std::shared_ptr<Link> Directory::least_loaded(Glob& glob, TimePoint now) {
  std::optional<std::pair<std::uint64_t, std::size_t>> best;  // A load, and whose it is.
  for (std::size_t i = 0; i < glob.matches.size() && !(best && best->first == 0); ++i) {
    const std::size_t index = (glob.next + i) % glob.matches.size();
    const std::optional<std::uint64_t> load = glob.matches[index]->load(now);
    if (load && (!best || *load < best->first)) best = {*load, index};
  }
  if (!best) return nullptr;
  glob.next = best->second + 1;
  return glob.matches[best->second];
}

std::shared_ptr<Link> Directory::find(std::string_view name) const {
  const std::scoped_lock lock(mutex_);
  const auto* found = links_.find(name);
  return found != nullptr ? found->second : nullptr;
}

std::vector<std::shared_ptr<Link>> Directory::all() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Link>> links;
  links.reserve(globs_.size() + links_.size());
  for (const auto& [pattern, glob] : globs_) links.push_back(glob.waiting);
  for (const auto& [name, link] : links_) links.push_back(link);
  return links;
}

NodeStats Directory::stats() const {
  const std::scoped_lock lock(mutex_);
  NodeStats stats = retired_;
  for (const auto& [name, link] : links_) link->report(stats);
  return stats;
}

Directory::Reports Directory::sweep(const Link::Circumstances& circumstances) {
  Reports reports;
  for (std::shared_ptr<Link>& link : all()) {
    Link::Report report = is_glob(link->name()) ? sweep_glob(link, circumstances)
                                                : link->sweep(circumstances, /*keep=*/false);
    if (report.stream == 0 && link->is_retired()) {
      const std::scoped_lock lock(mutex_);
      forget(link);
    }
    reports.emplace_back(std::move(link), std::move(report));
  }
  return reports;
}

Link::Report Directory::sweep_glob(const std::shared_ptr<Link>& waiting,
                                   const Link::Circumstances& circumstances) {
  const TimePoint now = circumstances.now;
  std::unique_lock lock(mutex_);
  Glob& glob = globs_.find(waiting->name())->second;  // Only this thread removes it.
  while (!closed_ && waiting->has_backlog()) {
    const std::shared_ptr<Link> target = least_loaded(glob, now);
    if (!target) {
      waiting->divert(false);
      break;
    }
    glob.hand_over_at = std::min(glob.hand_over_at, now + kMoreMatchesWithin);
    if (now < glob.hand_over_at) break;
    waiting->divert(true);
    lock.unlock();
    waiting->hand_over(target);
    lock.lock();
  }
  if (now >= glob.hand_over_at) glob.hand_over_at = kNever;
  const TimePoint hand_over_at = glob.hand_over_at;
  const bool is_in_use = now - glob.last_used < kGlobKeptFor;
  lock.unlock();

  Link::Report report = waiting->sweep(circumstances, is_in_use);
  report.next_sweep = std::min(report.next_sweep, hand_over_at);
  report.is_wanted |= is_in_use;
  return report;
}

void Directory::forget(const std::shared_ptr<Link>& link) {
  link->report(retired_);
  links_.erase(link->name());
  globs_.erase(link->name());
  for (auto& [pattern, glob] : globs_) std::erase(glob.matches, link);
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
