#include "link/directory.h"

#include <algorithm>
#include <iterator>
#include <thread>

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

Directory::Route Directory::route(std::string_view name, const CallTerms& terms, bool has_retries) {
  const Lock lock(mutex_);
  const bool is_routed = node_state_->supervision.is_routed(name) || has_retries;
  if (closed_) throw Error(*closed_);
  if (!is_routed) {
    if (const auto* found = links_.find(name)) return {found->second, Route::kNamedLink};
    if (!is_glob(name)) return {add_link(name), Route::kNamedLink};
  }
  Glob& glob = use_glob(name);
  if (!glob.queue->is_empty()) return {glob.queue, Route::kQueue};
  GlobRouter::Pick pick = glob.router.pick(terms.function, terms.mode, glob.last_used);
  if (pick.link && !(glob.is_search && pick.is_early && can_wait(terms, glob.last_used))) {
    return {std::move(pick.link), Route::kBestMatch, pick.has_other_matches};
  }
  glob.queue->set_handing_over(false);
  return {glob.queue, Route::kQueue};
}

bool Directory::reroute(std::string_view name, OutgoingCalls::Unsent& call,
                        GlobRouter::Avoided avoided, bool may_wait) {
  for (;; std::this_thread::yield()) {  // What was chosen has ended or retired since.
    Lock lock(mutex_);
    if (closed_ || node_state_->supervision.has_ended(name)) return false;
    Glob& glob = use_glob(name);
    GlobRouter::Pick pick;
    if (!may_wait || glob.queue->is_empty()) {
      pick = glob.router.pick(call.function, call.terms.mode, glob.last_used, avoided);
    }
    if (!pick.link && !may_wait) return false;
    std::shared_ptr<Destination> next = std::move(pick.link);
    if (!next) next = glob.queue;
    lock.unlock();
    call.terms.has_other_matches = pick.has_other_matches;
    if (next->adopt(call)) return true;
  }
}

std::shared_ptr<Link> Directory::add_link(std::string_view name) {
  check_peer_name(name);
  auto link = std::make_shared<Link>(node_state_, std::string(name));
  for (auto& [pattern, glob] : globs_) {
    if (is_match(pattern, link->name())) glob.router.add(link);
  }
  return links_.find_or_add(name).second = link;
}

Directory::Glob& Directory::use_glob(std::string_view pattern) {
  auto* found = globs_.find(pattern);
  if (found == nullptr) {
    check_pattern(pattern);
    auto queue = std::make_shared<GlobQueue>(node_state_, std::string(pattern));
    found = &globs_.find_or_add(pattern);
    auto& [key, glob] = *found;
    glob.queue = std::move(queue);
    glob.is_search = is_glob(pattern) && !node_state_->supervision.has(pattern);
    for (const auto& [name, link] : links_) {
      if (is_match(key, name)) glob.router.add(link);
    }
    node_state_->sweep_soon();
  }
  found->second.last_used = Clock::now();
  return found->second;
}

bool Directory::is_match(const std::string& pattern, const std::string& name) const {
  return name != node_state_->options.name && node_state_->supervision.matches(pattern, name);
}

bool Directory::is_best(const Destination& link, std::string_view pattern, const CallTerms& terms) {
  const Lock lock(mutex_);
  auto* const found = globs_.find(pattern);
  return found != nullptr &&
         found->second.router.is_best(link, terms.function, terms.mode, Clock::now());
}

Directory::Members Directory::members(std::string_view pattern) {
  const Lock lock(mutex_);
  node_state_->supervision.check_not_ended(pattern);
  if (closed_) throw Error(*closed_);
  const Glob& glob = use_glob(pattern);
  return {glob.router.members(glob.last_used),
          glob.is_search ? std::optional(glob.born) : std::nullopt};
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
    const GlobRouter::Pick pick = glob.router.pick(first->function, first->terms.mode, now);
    is_early = glob.is_search && ((pick.is_early && can_wait(first->terms, now)) ||
                                  (pick.link && glob.hand_over_at == kNever));
    if (!pick.link) queue.set_handing_over(false);
    if (!pick.link || is_early) break;
    queue.set_handing_over(true);
    const Unlock unlocked(mutex_);
    queue.hand_over(*pick.link, pick.has_other_matches);
  }
  if (now >= glob.hand_over_at) glob.hand_over_at = kNever;
  if (is_early) glob.hand_over_at = now + kMoreMatchesWithin;
  const TimePoint hand_over_at = glob.hand_over_at;
  const bool is_in_use =
      !node_state_->supervision.has_ended(queue.name()) && now - glob.last_used < kGlobKeptFor;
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

void Directory::end_supervised(std::string_view name, const Error& reason) {
  std::vector<std::shared_ptr<Destination>> ended;
  Lock lock(mutex_);
  node_state_->supervision.end(name, reason);
  if (const auto* found = links_.find(name)) ended.push_back(found->second);
  if (const auto* found = globs_.find(name)) ended.push_back(found->second.queue);
  lock.unlock();
  for (const auto& destination : ended) destination->say_goodbye(reason);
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
