// What `OutgoingCalls` knows of each of the other end's functions: its queue, grant and health.

#include <algorithm>
#include <chrono>
#include <limits>
#include <utility>

#include "protocol/outgoing_calls.h"

namespace oxcart::rpc {
namespace {

// How long a function that has calls may answer none before it looks stuck.
Duration usual_silence(const Timing& latency) {
  constexpr Duration kShortest = std::chrono::milliseconds(100);
  const auto count = std::max<Duration::rep>(static_cast<Duration::rep>(latency.count), 1);
  return std::max(kShortest, latency.total / count * 4);
}

}  // namespace

OutgoingCalls::Routes::Entry& OutgoingCalls::route_to(std::string_view function) {
  Routes::Entry& entry = routes_.find_or_add(function);
  if (std::exchange(entry.second.is_new, false)) {
    entry.second.stats = counters_.of(function);
    restart(entry);
  }
  return entry;
}

void OutgoingCalls::restart(Routes::Entry& route) {
  auto& [function, state] = route;
  state.listed = look_up(function);
  // Groups and topics wait for each other's calls, which a budget could deadlock.
  state.grant = ungranted_ && !is_reserved(function) ? Grant(*ungranted_) : Grant();
  state.health = {};
  state.given_up = state.sessions = 0;
}

void OutgoingCalls::drop_if_idle(Routes::Entry& route) {
  auto& [function, state] = route;
  if (routes_.size() <= kIdleFunctionsKept || state.calls > 0 || state.sessions > 0 ||
      !state.waiters.empty()) {
    return;
  }
  state.grant.on_recalled();
  release_surplus(route);
  routes_.erase(function);
}

FunctionList::Entry OutgoingCalls::look_up(std::string_view function) const {
  return functions_ && !is_reserved(function) ? functions_->find(function)
                                              : FunctionList::Entry{kOwnQueue, 1};
}

void OutgoingCalls::on_listed(const FunctionList::Change& change, TimePoint now, Effects& effects) {
  if (!functions_) functions_.emplace();
  functions_->apply(change);
  for (auto& [function, route] : routes_) {
    // What was known was about another definition, or about none.
    if (route.listed.min_calls == 0) route.health = {};
    route.listed = look_up(function);
  }
  if (writer_ == nullptr) return;
  writer_->regroup([this](std::string_view function) { return look_up(function).queue; });
  send_backlog(now, effects);
}

bool OutgoingCalls::must_wait_for_grant(Routes::Entry& route, const CallTerms& terms) {
  Route& state = route.second;
  if (state.grant.covers(state.admitted.held_with(terms.bytes))) return false;
  // A more urgent call waits in the backlog, where it passes the others.
  if (!state.backlog.empty() && terms.priority > first_of(state).priority) return false;
  if (sending_ && state.backlog.empty())
    ask(route, Credit().held_with(terms.bytes), terms.priority);
  return state.grant.is_refused() || (sending_ && state.grant.is_pending());
}

void OutgoingCalls::stop_expecting_grant(const CallTerms& terms) {
  route_to(terms.function).second.grant.stop_expecting();
}

void OutgoingCalls::ask(Routes::Entry& route, std::uint64_t bytes, std::int32_t priority) {
  if (route.second.grant.ask(bytes, priority)) {
    writer_->send_about(route.first, FrameKind::kAsk, bytes, priority);
  }
}

void OutgoingCalls::on_granted(std::string_view function, std::uint64_t bytes, TimePoint now,
                               Effects& effects) {
  Routes::Entry& entry = route_to(function);
  Route& route = entry.second;
  route.grant.on_granted(bytes, !route.waiters.empty());
  route.last_progress = now;
  effects.credit_returned |= !route.waiters.empty();
  drop_if_idle(entry);
  send_backlog(now, effects);
}

void OutgoingCalls::on_recalled(std::string_view function) {
  Routes::Entry* const route = routes_.find(function);
  if (route == nullptr) return;
  route->second.grant.on_recalled();
  release_surplus(*route);
}

// Nothing is kept for the backlog: callers that each held a part of what they need would deadlock.
void OutgoingCalls::release_surplus(Routes::Entry& route) {
  auto& [function, state] = route;
  if (!state.grant.is_recalled()) return;
  const std::uint64_t bytes = state.grant.release(state.admitted.held() - state.backlogged.held());
  if (bytes > 0) writer_->send_about(function, FrameKind::kRelease, bytes);
  // An ask whose call has gone must hold up nobody. An empty one stays, since its grant is how a
  // glob learns that the function has room again.
  if (state.grant.is_refused() && state.waiters.empty() &&
      state.admitted.held() == state.sent.held()) {
    ask(route, 0, std::numeric_limits<std::int32_t>::min());
  }
}

void OutgoingCalls::on_session_closed(std::string_view function) {
  Route& route = route_to(function).second;
  // The stream may have changed between the opening's answer and its caller's look at it.
  if (route.sessions > 0) --route.sessions;
}

Replica OutgoingCalls::as_replica(std::string_view function, TimePoint now) {
  if (is_reserved(function)) return {};
  Routes::Entry* const found = routes_.find(function);
  if (found == nullptr) return {.lacks_function = look_up(function).min_calls == 0};
  Route& route = found->second;
  const std::uint64_t awaited = route.calls - route.given_up;
  // A stream that is silent may only be waiting for its reader.
  const bool has_work = awaited - route.flowing >= std::max(route.listed.min_calls, 1U);
  const bool is_blocked =
      route.grant.is_refused() || (!route.waiters.empty() && !route.grant.is_pending());
  return {.in_flight = awaited,
          .sessions = route.sessions + route.openings,
          .lacks_function = route.listed.min_calls == 0,
          .is_on_trial = has_work && !route.health.is_known(),
          .is_overdue = has_work && now - route.last_progress > usual_silence(route.stats->latency),
          .failure_rate = route.health.failure_rate(),
          .may_be_retried = route.health.take_turn(now) && !has_work,
          .blocked_for = is_blocked ? std::optional(now - route.last_progress) : std::nullopt};
}

}  // namespace oxcart::rpc
