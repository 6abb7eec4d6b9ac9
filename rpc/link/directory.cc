#include "link/directory.h"

#include <algorithm>
#include <iterator>

#include "protocol/names.h"

namespace oxcart::rpc {
namespace {

using namespace std::chrono_literals;

// A glob keeps track of its matches for this long after its last call.
constexpr Duration kGlobKeptFor = 10min;
// Once a first match appears, the queued calls wait this much longer, or it would get them all.
// Early calls (see `GlobRouter::Pick`) are looked at again this often.
constexpr Duration kMoreMatchesWithin = 20ms;

// An early call keeps nine tenths of its time, which the replica may need.
bool can_wait(const CallTerms& terms, TimePoint now) {
  return now + kMoreMatchesWithin - terms.start < (terms.deadline - terms.start) / 10;
}

}  // namespace

std::shared_ptr<Link> Directory::link(std::string_view name) {
  const Lock lock(mutex_);
  if (closed_) throw Error(*closed_);
  const auto* found = links_.find(name);
  return found != nullptr ? found->second : add_link(name);
}

std::shared_ptr<Destination> Directory::route(std::string_view name, const CallTerms& terms) {
  const Lock lock(mutex_);
  if (closed_) throw Error(*closed_);
  if (const auto* found = links_.find(name)) return found->second;
  if (!is_glob(name)) return add_link(name);
  Glob& glob = find_or_add_glob(name);
  glob.last_used = Clock::now();
  if (!glob.queue->is_empty()) return glob.queue;
  GlobRouter::Pick pick = glob.router.pick(terms.function, glob.last_used);
  if (pick.link && !(pick.is_early && can_wait(terms, glob.last_used))) return std::move(pick.link);
  glob.queue->set_handing_over(false);
  return glob.queue;
}

std::shared_ptr<Link> Directory::add_link(std::string_view name) {
  check_peer_name(name);
  auto link = std::make_shared<Link>(node_state_, std::string(name));
  for (auto& [pattern, glob] : globs_) {
    if (name != node_state_->options.name && matches(pattern, link->name())) glob.router.add(link);
  }
  return links_.find_or_add(name).second = link;
}

Directory::Glob& Directory::find_or_add_glob(std::string_view pattern) {
  if (auto* const found = globs_.find(pattern)) return found->second;
  check_pattern(pattern);
  auto queue = std::make_shared<GlobQueue>(node_state_, std::string(pattern));
  auto& [key, glob] = globs_.find_or_add(pattern);
  glob.queue = std::move(queue);
  for (const auto& [name, link] : links_) {
    if (name != node_state_->options.name && matches(key, name)) glob.router.add(link);
  }
  node_state_->sweep_soon();
  return glob;
}

bool Directory::is_best(const Destination& link, std::string_view pattern,
                        std::string_view function) {
  const Lock lock(mutex_);
  auto* const found = globs_.find(pattern);
  return found != nullptr && found->second.router.is_best(link, function, Clock::now());
}

Directory::Members Directory::members(std::string_view pattern) {
  const Lock lock(mutex_);
  if (closed_) throw Error(*closed_);
  Glob& glob = find_or_add_glob(pattern);
  glob.last_used = Clock::now();
  return {glob.router.members(glob.last_used), glob.born};
}

std::shared_ptr<Link> Directory::find(std::string_view name) const {
  const Lock lock(mutex_);
  const auto* found = links_.find(name);
  return found != nullptr ? found->second : nullptr;
}

std::vector<std::shared_ptr<Link>> Directory::links() const {
  const Lock lock(mutex_);
  std::vector<std::shared_ptr<Link>> links;
  links.reserve(links_.size());
  for (const auto& [name, link] : links_) links.push_back(link);
  return links;
}

std::vector<std::shared_ptr<GlobQueue>> Directory::queues() const {
  const Lock lock(mutex_);
  std::vector<std::shared_ptr<GlobQueue>> queues;
  queues.reserve(globs_.size());
  for (const auto& [pattern, glob] : globs_) queues.push_back(glob.queue);
  return queues;
}

std::vector<std::shared_ptr<Destination>> Directory::destinations() const {
  std::vector<std::shared_ptr<Destination>> all;
  std::ranges::move(queues(), std::back_inserter(all));
  std::ranges::move(links(), std::back_inserter(all));
  return all;
}

NodeStats Directory::stats() const {
  const Lock lock(mutex_);
  NodeStats stats = retired_;
  for (const auto& [pattern, glob] : globs_) glob.queue->add_to(stats);
  for (const auto& [name, link] : links_) link->add_to(stats);
  return stats;
}

Directory::Reports Directory::sweep(const Destination::SweepInput& input) {
  Reports reports;
  for (const std::shared_ptr<GlobQueue>& queue : queues()) {
    reports.emplace_back(queue, sweep_glob(*queue, input));
  }
  for (const std::shared_ptr<Link>& link : links()) {
    if (reports.emplace_back(link, link->sweep(input)).second.is_retired) forget(link);
  }
  return reports;
}

Destination::SweepReport Directory::sweep_glob(GlobQueue& queue,
                                               const Destination::SweepInput& input) {
  const TimePoint now = input.now;
  Lock lock(mutex_);
  Glob& glob = globs_.find(queue.name())->second;  // Only this thread removes it.
  bool is_early = false;
  while (const auto first = closed_ ? std::nullopt : queue.peek()) {
    if (glob.hand_over_at != kNever && now < glob.hand_over_at) break;
    const GlobRouter::Pick pick = glob.router.pick(first->function, now);
    is_early = (pick.is_early && can_wait(first->terms, now)) ||
               (pick.link && glob.hand_over_at == kNever);
    if (!pick.link) queue.set_handing_over(false);
    if (!pick.link || is_early) break;
    queue.set_handing_over(true);
    const Unlock unlocked(mutex_);
    queue.hand_over(*pick.link);
  }
  if (now >= glob.hand_over_at) glob.hand_over_at = kNever;
  if (is_early) glob.hand_over_at = now + kMoreMatchesWithin;
  const TimePoint hand_over_at = glob.hand_over_at;
  const bool is_in_use = now - glob.last_used < kGlobKeptFor;
  lock.unlock();

  Destination::SweepReport report = queue.sweep(input, is_in_use);
  report.next_sweep = std::min(report.next_sweep, hand_over_at);
  if (report.is_retired) {
    lock.lock();
    queue.add_to(retired_);
    globs_.erase(queue.name());
  }
  return report;
}

void Directory::forget(const std::shared_ptr<Link>& link) {
  const Lock lock(mutex_);
  link->add_to(retired_);
  links_.erase(link->name());
  for (auto& [pattern, glob] : globs_) glob.router.remove(link);
}

bool Directory::close(const Error& reason) {
  const Lock lock(mutex_);
  if (closed_) return false;
  closed_ = reason;
  return true;
}

void Directory::check_open() const {
  const Lock lock(mutex_);
  if (closed_) throw Error(*closed_);
}

}  // namespace oxcart::rpc
