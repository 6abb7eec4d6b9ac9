#include "protocol/outgoing_calls.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

namespace oxcart::rpc {
namespace {

constexpr std::string_view kBudgetWasFull =
    "until its deadline, unanswered calls filled that peer's max_total_queued_bytes";

}  // namespace

Error too_large(std::uint64_t bytes, const Limits& limits, bool has_run) {
  return {ErrorKind::kEncode,
          fmt::format("a message of {} bytes is past max_message_bytes, which is {}", bytes,
                      limits.max_message_bytes),
          has_run};
}

OutgoingCalls::OutgoingCalls(std::string peer, const Limits& own_limits, CallId last_call)
    : peer_(std::move(peer)), own_limits_(own_limits), limits_(own_limits), last_call_(last_call) {}

template <typename Visit>
void OutgoingCalls::for_each_awaited(const Visit& visit) {
  for (auto next = calls_.begin(); next != calls_.end();) {
    const auto entry = next++;
    if (entry->second.call) visit(entry);
  }
}

std::shared_ptr<CallState> OutgoingCalls::take_call(Outgoing& outgoing) {
  if (outgoing.call && outgoing.items > 0) --outgoing.route->second.flowing;
  return std::move(outgoing.call);
}

template <typename What>
void OutgoingCalls::give_up(Calls::iterator entry, ErrorKind kind, const What& what,
                            Effects& effects) {
  Outgoing& outgoing = entry->second;
  const bool has_left = outgoing.sent && !writer_->withdraw(entry->first);
  effects.ended.push_back(
      {take_call(outgoing),
       Error(kind, fmt::format("{} {}", describe(outgoing), what(has_left)), has_left)});
  if (CallStats* const stats = outgoing.route->second.stats) count_error(*stats, kind);
  if (has_left) {
    ++outgoing.route->second.given_up;
    const std::uint32_t timed_out = kind == ErrorKind::kTimeout ? 1 : 0;
    // The goodbye will end a stream, whose server should see that its reader is lost.
    if (is_closing_ && outgoing.mode == CallMode::kStream) return;
    writer_->send_now({.kind = FrameKind::kCancel, .call = entry->first, .load = timed_out}, {});
  } else {
    forget(entry);
    effects.credit_returned = true;
  }
}

// The route whose first call in the backlog goes before the others.
template <typename Filter>
OutgoingCalls::Route* OutgoingCalls::first_in_backlog(const Filter& is_eligible) {
  Route* first = nullptr;
  if (backlog_size_ == 0) return first;
  for (auto& [function, route] : routes_) {
    if (route.backlog.empty()) continue;
    const Place& place = route.backlog.begin()->first;
    if ((first == nullptr || place < first->backlog.begin()->first) && is_eligible(route)) {
      first = &route;
    }
  }
  return first;
}

void OutgoingCalls::open(FrameWriter& writer, const Agreed& agreed, TimePoint now,
                         Effects& effects) {
  ungranted_ = agreed.ungranted;
  has_modes_ = agreed.has_modes;
  if (std::exchange(writer_, &writer) == nullptr) {
    for (auto& route : routes_) restart(route);
  }
  limits_ = agreed.limits;
  sending_ = true;
  send_backlog(now, effects);
}

void OutgoingCalls::give_up_sent(std::string_view reason, Effects& effects) {
  const auto what = [reason](bool) { return fmt::format("was lost: {}", reason); };
  for_each_awaited([&](Calls::iterator entry) {
    if (entry->second.sent) give_up(entry, ErrorKind::kPeerLost, what, effects);
  });
}

void OutgoingCalls::close(std::string_view reason, std::uint64_t read_at_most, bool with_backlog,
                          Effects& effects) {
  ungranted_.reset();
  functions_.reset();
  for (auto& route : routes_) restart(route);
  if (writer_ == nullptr) return;
  std::unordered_set<CallId> unread;
  for (const FrameWriter::Receipt& receipt : writer_->unacknowledged()) {
    if (receipt.end > read_at_most && receipt.is_request) unread.insert(receipt.call);
  }
  for (auto next = calls_.begin(); next != calls_.end();) {
    const auto entry = next++;
    auto& [id, outgoing] = *entry;
    const bool is_bound =
        outgoing.sent || outgoing.awaits_grant || outgoing.mode == CallMode::kInSession;
    if (!is_bound && !with_backlog && !outgoing.is_routed) continue;
    if (outgoing.call) {
      const bool may_have_run = outgoing.sent && !unread.contains(id) && !writer_->withdraw(id);
      effects.ended.push_back(
          {take_call(outgoing),
           Error(ErrorKind::kPeerLost, fmt::format("{} was lost: {}", describe(outgoing), reason),
                 may_have_run)});
      if (CallStats* const stats = outgoing.route->second.stats) ++stats->lost;
    }
    forget(entry);
  }
  effects.credit_returned = true;
  writer_ = nullptr;
  sending_ = false;
  limits_ = own_limits_;
}

OutgoingCalls::Calls::iterator OutgoingCalls::in_flight(CallId id) {
  const auto entry = calls_.find(id);
  if (entry == calls_.end() || !entry->second.sent || writer_->withdraw(id)) {
    throw ProtocolError(fmt::format("an answer came to call {}, which is not in flight", id));
  }
  return entry;
}

std::shared_ptr<CallState> OutgoingCalls::on_answer(CallId id, std::optional<ErrorKind> error,
                                                    TimePoint now, Effects& effects) {
  const auto entry = in_flight(id);
  std::shared_ptr<CallState> call = take_call(entry->second);
  if (call) {
    count(entry->second, error, now);
  } else {
    --entry->second.route->second.given_up;
  }
  forget(entry);
  effects.credit_returned |= waiters_ > 0;
  return call;
}

void OutgoingCalls::count(const Outgoing& outgoing, std::optional<ErrorKind> error, TimePoint now) {
  Route& route = outgoing.route->second;
  route.last_progress = now;
  if (error == ErrorKind::kMoved) return;
  if (error) {
    // A refusal only shows a load, which the answer reports, and a lost session may have been idle.
    if (error != ErrorKind::kOverloaded && error != ErrorKind::kSessionLost)
      route.health.on_failure(now);
  } else if (outgoing.mode == CallMode::kOpen) {
    ++route.sessions;
    route.health.on_session_opened(now);
  } else if (outgoing.runs_handler) {
    route.health.on_success();
  }
  if (route.stats == nullptr) return;
  if (outgoing.items == 0) route.stats->latency.add(now - outgoing.start);
  if (error) return count_error(*route.stats, *error);
  ++route.stats->succeeded;
}

// Waiters are served in order, or a flood of small calls would starve a large or urgent one.
std::optional<CallId> OutgoingCalls::begin(const CallTerms& terms, std::shared_ptr<CallState> call,
                                           WaiterId& waiter) {
  if (terms.bytes > limits_.max_message_bytes) {
    if (CallStats* const stats = counters_.of(terms.function)) ++stats->failed;
    throw too_large(terms.bytes, limits_, false);
  }
  auto& entry = route_to(terms.function);
  Route& route = entry.second;
  const Place place = place_of(terms.priority, waiter != 0 ? waiter : last_waiter_ + 1);
  const bool is_first = route.waiters.empty() || !(*route.waiters.begin() < place);
  const bool has_room = route.admitted.allows(terms.bytes, limits_.max_queued_bytes);
  if (!is_first || !has_room || must_wait_for_grant(entry, terms)) {
    route.ran_short |= !has_room;
    if (route.waiters.insert(place).second) {
      waiter = ++last_waiter_;
      ++waiters_;
    }
    if (is_first) {
      route.grant.end_promise();
      release_surplus(entry);
    }
    return std::nullopt;
  }
  if (route.admitted.unused()) route.ran_short = false;
  return admit(entry, terms, terms.mode == CallMode::kStream ? kNever : terms.deadline,
               std::move(call));
}

void OutgoingCalls::leave(const CallTerms& terms, WaiterId waiter) {
  auto& route = route_to(terms.function);
  waiters_ -= route.second.waiters.erase(place_of(terms.priority, waiter));
  route.second.grant.end_promise();
  release_surplus(route);
  drop_if_idle(route);
}

Error OutgoingCalls::overloaded(const CallTerms& terms) {
  const Route& route = route_to(terms.function).second;
  if (route.stats != nullptr) ++route.stats->refused;
  const bool had_room = route.admitted.allows(terms.bytes, limits_.max_queued_bytes);
  return {ErrorKind::kOverloaded,
          fmt::format("the call to '{}' on '{}' was not sent: {}", terms.function, peer_,
                      had_room && route.grant.has_asked()
                          ? kBudgetWasFull
                          : "until its deadline, "
                            "earlier calls to that function filled max_queued_bytes")};
}

CallId OutgoingCalls::adopt(const CallTerms& terms, std::shared_ptr<CallState> call) {
  return admit(route_to(terms.function), terms, terms.deadline, std::move(call));
}

CallId OutgoingCalls::admit(Routes::Entry& route, const CallTerms& terms, TimePoint deadline,
                            std::shared_ptr<CallState> call) {
  CallId id =
      is_ordered_by_start_ ? last_call_ + terms.start.time_since_epoch().count() : ++last_call_;
  while (is_ordered_by_start_ && calls_.contains(id)) ++id;
  calls_.try_emplace(id, Outgoing{std::move(call), &route, terms.bytes, terms.start, deadline,
                                  terms.priority, terms.mode, terms.is_routed,
                                  terms.is_routed && terms.has_other_matches, terms.runs_handler});
  route.second.admitted.take(terms.bytes);
  ++route.second.calls;
  if (terms.mode == CallMode::kOpen) ++route.second.openings;
  if (is_reserved(route.first)) ++reserved_;
  return id;
}

bool OutgoingCalls::has_credit(const Outgoing& outgoing) const {
  return sending_ && sent_count_ < kMaxCallsInFlight &&
         outgoing.route->second.sent.allows(outgoing.bytes, limits_.max_queued_bytes);
}

bool OutgoingCalls::can_send(const Outgoing& outgoing) const {
  const Route& route = outgoing.route->second;
  // One that is too large for the other end goes on to fail, and needs no grant for that.
  return has_credit(outgoing) && (route.grant.covers(route.sent.held_with(outgoing.bytes)) ||
                                  outgoing.bytes > limits_.max_message_bytes);
}

const OutgoingCalls::Outgoing& OutgoingCalls::first_of(const Route& route) {
  return calls_.find(route.backlog.begin()->first.second)->second;
}

bool OutgoingCalls::is_next_in_queue(const Route& route) const {
  return route.listed.queue == kOwnQueue || std::ranges::none_of(routes_, [&](const auto& entry) {
           const Route& other = entry.second;
           return other.listed.queue == route.listed.queue && !other.backlog.empty() &&
                  other.backlog.begin()->first < route.backlog.begin()->first;
         });
}

void OutgoingCalls::send(CallId id, OutgoingMessage& message, TimePoint now, Effects& effects) {
  const auto entry = calls_.find(id);
  if (entry == calls_.end()) return;
  Routes::Entry& named = *entry->second.route;
  Route& route = named.second;
  const bool is_first = route.listed.queue == kOwnQueue ? route.backlog.empty() : !has_backlog();
  if (is_first && can_send(entry->second)) {
    transmit(entry, message, now, effects);
    return;
  }
  message.keep();
  entry->second.awaits_grant = has_credit(entry->second);
  route.backlog.emplace(place_of(entry->second.priority, id), std::move(message));
  route.backlogged.take(entry->second.bytes);
  ++backlog_size_;
  release_surplus(named);
  send_backlog(now, effects);
}

void OutgoingCalls::send_backlog(TimePoint now, Effects& effects) {
  if (!sending_) return;
  const auto can_go = [this](const Route& route) {
    return can_send(first_of(route)) && is_next_in_queue(route);
  };
  while (Route* route = first_in_backlog(can_go)) {
    auto held = route->backlog.extract(route->backlog.begin());
    const auto entry = calls_.find(held.key().second);
    route->backlogged.give_back(entry->second.bytes);
    --backlog_size_;
    transmit(entry, held.mapped(), now, effects);
  }
  if (!has_backlog() || !ungranted_) return;
  for (auto& entry : routes_) {
    if (entry.second.backlog.empty()) continue;
    const Outgoing& first = first_of(entry.second);
    if (has_credit(first) && is_next_in_queue(entry.second)) {
      ask(entry, Credit().held_with(first.bytes), first.priority);
    }
  }
}

void OutgoingCalls::transmit(Calls::iterator entry, OutgoingMessage& message, TimePoint now,
                             Effects& effects) {
  auto& [id, outgoing] = *entry;
  // The other end's limit was unknown when a call from the backlog began.
  if (outgoing.bytes > limits_.max_message_bytes) {
    const Error error = too_large(outgoing.bytes, limits_, false);
    const auto what = [&](bool) { return fmt::format("was not sent: {}", error.what()); };
    give_up(entry, error.kind(), what, effects);
    return;
  }
  if (outgoing.mode != CallMode::kCall && !has_modes_) {
    const auto what = [](bool) {
      return "was not sent: that peer runs an older release of Oxcart, which has no streams or "
             "sessions";
    };
    give_up(entry, ErrorKind::kOther, what, effects);
    return;
  }
  auto& [function, route] = *outgoing.route;
  outgoing.sent = true;
  if (route.sent.unused()) route.last_progress = now;
  route.sent.take(outgoing.bytes);
  ++sent_count_;
  const std::uint32_t flags = has_modes_ && outgoing.has_other_matches ? kMayMove : 0;
  const FrameHeader header{.kind = FrameKind::kRequest,
                           .call = id,
                           .priority = outgoing.priority,
                           .load = static_cast<std::uint32_t>(outgoing.mode) | flags};
  const TimePoint deadline = outgoing.mode == CallMode::kStream ? kNever : outgoing.deadline;
  writer_->send({header, function, deadline, route.listed.queue}, message, load() > 1, now);
}

void OutgoingCalls::cancel(CallId id, TimePoint now, Effects& effects) {
  const auto entry = calls_.find(id);
  if (entry == calls_.end() || !entry->second.call) return;
  // A caller that keeps its own time limits gives up on a stuck replica in this way.
  if (entry->second.sent && entry->second.items == 0)
    entry->second.route->second.health.on_failure(now);
  give_up(entry, ErrorKind::kCancelled, [](bool) { return "was cancelled"; }, effects);
  send_backlog(now, effects);
}

TimePoint OutgoingCalls::expire(TimePoint now, const std::function<std::string()>& link_problem,
                                Effects& effects) {
  TimePoint earliest = kNever;
  std::optional<std::string> note;
  for_each_awaited([&](Calls::iterator entry) {
    const Outgoing& outgoing = entry->second;
    if (outgoing.deadline > now) {
      earliest = std::min(earliest, outgoing.deadline);
      return;
    }
    if (!note) note = link_problem();
    Route& route = outgoing.route->second;
    if (!outgoing.sent && route.grant.is_refused()) {
      const auto what = [](bool) { return fmt::format("was not sent: {}", kBudgetWasFull); };
      return give_up(entry, ErrorKind::kOverloaded, what, effects);
    }
    if (outgoing.sent) route.health.on_failure(now);
    if (route.stats != nullptr && outgoing.mode != CallMode::kStream)
      route.stats->latency.add(outgoing.deadline - outgoing.start);
    const auto what = [&](bool has_left) {
      return fmt::format(
          "timed out waiting for {}{}{}",
          has_left   ? (outgoing.mode == CallMode::kStream ? "its next item" : "its reply")
          : sending_ ? "its turn to be sent"
                     : fmt::format("a link to '{}'", peer_),
          note->empty() ? "" : fmt::format(" ({})", *note),
          // That can be why its batch never filled.
          route.grant.is_refused() ? "; max_total_queued_bytes was holding later calls back"
          : route.ran_short        ? "; max_queued_bytes was holding later calls back"
                                   : "");
    };
    give_up(entry, ErrorKind::kTimeout, what, effects);
  });
  if (note) send_backlog(now, effects);
  return earliest;
}

void OutgoingCalls::fail_backlog(ErrorKind kind, std::string_view reason, Effects& effects) {
  const auto what = [reason](bool) { return fmt::format("was not sent: {}", reason); };
  for_each_awaited([&](Calls::iterator entry) {
    if (!entry->second.sent) give_up(entry, kind, what, effects);
  });
}

void OutgoingCalls::fail_all(const Error& reason, Effects& effects) {
  is_closing_ = true;
  const ErrorKind kind = reason.kind() == ErrorKind::kOther ? ErrorKind::kCancelled : reason.kind();
  const auto what = [&reason](bool) { return fmt::format("ended: {}", reason.what()); };
  for_each_awaited([&](Calls::iterator entry) { give_up(entry, kind, what, effects); });
  effects.credit_returned = true;
}

std::optional<OutgoingCalls::Unsent> OutgoingCalls::peek_unsent() {
  const Route* route = first_in_backlog([](const Route&) { return true; });
  if (route == nullptr) return std::nullopt;
  const Outgoing& first = first_of(*route);
  return Unsent{
      nullptr,
      first.route->first,
      {{}, first.bytes, first.deadline, first.priority, first.start, first.mode, first.is_routed}};
}

std::optional<OutgoingCalls::Unsent> OutgoingCalls::take_unsent() {
  std::optional<Unsent> unsent = peek_unsent();
  if (!unsent) return unsent;
  auto& [place, message] = *routes_.find(unsent->function)->second.backlog.begin();
  const auto entry = calls_.find(place.second);
  unsent->call = std::move(entry->second.call);
  unsent->message = std::move(message);
  forget(entry);
  return unsent;
}

void OutgoingCalls::forget(Calls::iterator entry) {
  const Outgoing& outgoing = entry->second;
  Route& route = outgoing.route->second;
  route.admitted.give_back(outgoing.bytes);
  if (is_reserved(outgoing.route->first)) --reserved_;
  if (outgoing.sent) {
    route.sent.give_back(outgoing.bytes);
    --sent_count_;
  } else if (route.backlog.erase(place_of(outgoing.priority, entry->first)) > 0) {
    route.backlogged.give_back(outgoing.bytes);
    --backlog_size_;
  }
  --route.calls;
  if (outgoing.mode == CallMode::kOpen) --route.openings;
  release_surplus(*outgoing.route);
  drop_if_idle(*outgoing.route);
  calls_.erase(entry);
}

bool OutgoingCalls::is_awaited() const {
  return std::ranges::any_of(calls_, [](const auto& entry) { return !!entry.second.call; });
}

std::string OutgoingCalls::describe(const Outgoing& outgoing) const {
  return fmt::format("the call to '{}' on '{}'", outgoing.route->first, peer_);
}

}  // namespace oxcart::rpc
