#include "directory.h"

#include <algorithm>

#include "protocol/names.h"

namespace oxcart::rpc {
namespace {

using namespace std::chrono_literals;

// Replicas that come or go are followed for so long after the last call to their glob.
constexpr Duration kGlobKeptFor = 10min;
// Calls that waited for a first match wait so much longer, or that one would get them all.
// Those that are early are looked at again as often.
constexpr Duration kMoreMatchesWithin = 20ms;

// An early call keeps nine tenths of its time, which the replica may need.
bool can_wait(const CallTerms& terms, TimePoint now) {
  return now + kMoreMatchesWithin - terms.start < (terms.deadline - terms.start) / 10;
}

}  // namespace

std::shared_ptr<Link> Directory::get(std::string_view name, const CallTerms& terms) {
  const std::scoped_lock lock(mutex_);
  if (closed_) throw Error(*closed_);
  if (const auto* found = links_.find(name)) return found->second;
  if (is_glob(name)) return route(name, terms);
  check_peer_name(name);
  auto link = std::make_shared<Link>(node_state_, std::string(name));
  for (auto& [pattern, glob] : globs_) {
    if (name != node_state_->options.name && matches(pattern, link->name())) glob.router.add(link);
  }
  return links_.find_or_add(name).second = link;
}

std::shared_ptr<Link> Directory::route(std::string_view pattern, const CallTerms& terms) {
  auto* found = globs_.find(pattern);
  if (found == nullptr) {
    check_pattern(pattern);
    auto waiting = std::make_shared<Link>(node_state_, std::string(pattern));
    found = &globs_.find_or_add(pattern);
    found->second.waiting = std::move(waiting);
    for (const auto& [name, link] : links_) {
      if (name != node_state_->options.name && matches(found->first, name)) {
        found->second.router.add(link);
      }
    }
    node_state_->sweep_soon();
  }
  Glob& glob = found->second;
  glob.last_used = Clock::now();
  if (glob.waiting->has_backlog()) return glob.waiting;
  GlobRouter::Pick pick = glob.router.pick(terms.function, glob.last_used);
  if (pick.link && !(pick.is_early && can_wait(terms, glob.last_used))) return std::move(pick.link);
  glob.waiting->divert(false);
  return glob.waiting;
}

bool Directory::is_best(const Link& link, std::string_view pattern, std::string_view function) {
  const std::scoped_lock lock(mutex_);
  auto* const found = globs_.find(pattern);
  return found != nullptr && found->second.router.is_best(link, function, Clock::now());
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
  for (const auto& [pattern, glob] : globs_) glob.waiting->report_calls(stats);
  for (const auto& [name, link] : links_) {
    link->report(stats);
    link->report_calls(stats);
  }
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
  bool is_early = false;
  while (const auto first = closed_ ? std::nullopt : waiting->peek_unsent()) {
    if (glob.hand_over_at != kNever && now < glob.hand_over_at) break;
    const GlobRouter::Pick pick = glob.router.pick(first->function, now);
    is_early = (pick.is_early && can_wait(first->terms, now)) ||
               (pick.link && glob.hand_over_at == kNever);
    if (!pick.link) waiting->divert(false);
    if (!pick.link || is_early) break;
    waiting->divert(true);
    lock.unlock();
    waiting->hand_over(pick.link);
    lock.lock();
  }
  if (now >= glob.hand_over_at) glob.hand_over_at = kNever;
  if (is_early) glob.hand_over_at = now + kMoreMatchesWithin;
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
  link->report_calls(retired_);
  links_.erase(link->name());
  globs_.erase(link->name());
  for (auto& [pattern, glob] : globs_) glob.router.remove(link);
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
