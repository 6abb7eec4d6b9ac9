#include "protocol/outgoing_calls.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

namespace oxcart::rpc {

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

template <typename What>
void OutgoingCalls::give_up(Calls::Iterator entry, ErrorKind kind, const What& what,
                            Effects& effects) {
  Outgoing& outgoing = entry->second;
  const bool has_left = outgoing.sent && !writer_->withdraw(entry->first);
  effects.ended.push_back(
      {std::move(outgoing.call),
       Error(kind, fmt::format("{} {}", describe(outgoing), what(has_left)), has_left)});
  if (has_left) {
    writer_->send_now(FrameKind::kCancel, entry->first);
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
    if ((first == nullptr || place < first->backlog.begin()->first) &&
        is_eligible(calls_.find(place.second)->second)) {
      first = &route;
    }
  }
  return first;
}

void OutgoingCalls::open(FrameWriter& writer, const Limits& agreed, TimePoint now,
                         Effects& effects) {
  writer_ = &writer;
  limits_ = agreed;
  sending_ = true;
  send_backlog(now, effects);
}

void OutgoingCalls::give_up_sent(std::string_view reason, Effects& effects) {
  const auto what = [reason](bool) { return fmt::format("was lost: {}", reason); };
  for_each_awaited([&](Calls::Iterator entry) {
    if (entry->second.sent) give_up(entry, ErrorKind::kPeerLost, what, effects);
  });
}

void OutgoingCalls::close(std::string_view reason, Loss loss, bool with_backlog, Effects& effects) {
  if (writer_ == nullptr) return;
  std::unordered_set<CallId> unread;
  for (const FrameWriter::Receipt& receipt : writer_->unacknowledged()) {
    if (loss == Loss::kGoodbye && receipt.is_request) unread.insert(receipt.call);
  }
  for (auto next = calls_.begin(); next != calls_.end();) {
    const auto entry = next++;
    auto& [id, outgoing] = *entry;
    if (!outgoing.sent && !with_backlog) continue;
    if (outgoing.call) {
      const bool may_have_run = outgoing.sent && !unread.contains(id) && !writer_->withdraw(id);
      effects.ended.push_back(
          {std::move(outgoing.call),
           Error(ErrorKind::kPeerLost, fmt::format("{} was lost: {}", describe(outgoing), reason),
                 may_have_run)});
    }
    forget(entry);
  }
  effects.credit_returned = true;
  writer_ = nullptr;
  sending_ = false;
  limits_ = own_limits_;
}

OutgoingCalls::Calls::Iterator OutgoingCalls::in_flight(CallId id) {
  const auto entry = calls_.find(id);
  if (entry == calls_.end() || !entry->second.sent || writer_->withdraw(id)) {
    throw ProtocolError(fmt::format("an answer came to call {}, which is not in flight", id));
  }
  return entry;
}

std::shared_ptr<Call> OutgoingCalls::on_answer(CallId id, Effects& effects) {
  const auto entry = in_flight(id);
  std::shared_ptr<Call> call = std::move(entry->second.call);
  forget(entry);
  effects.credit_returned |= waiters_ > 0;
  return call;
}

// Waiters are served in order, or a flood of small calls would starve a large or urgent one.
std::optional<CallId> OutgoingCalls::begin(const CallTerms& terms, std::shared_ptr<Call> call,
                                           Turn& turn) {
  if (terms.bytes > limits_.max_message_bytes) throw too_large(terms.bytes, limits_, false);
  auto& entry = routes_.find_or_add(terms.function);
  Route& route = entry.second;
  const Place place = place_of(terms.priority, turn != 0 ? turn : last_turn_ + 1);
  if ((!route.waiters.empty() && *route.waiters.begin() < place) ||
      !route.admitted.allows(terms.bytes, limits_.max_queued_bytes)) {
    route.ran_short = true;
    if (route.waiters.insert(place).second) {
      turn = ++last_turn_;
      ++waiters_;
    }
    return std::nullopt;
  }
  if (route.admitted.unused()) route.ran_short = false;
  return admit(entry, terms, std::move(call));
}

void OutgoingCalls::leave(const CallTerms& terms, Turn turn) {
  auto& route = routes_.find_or_add(terms.function);
  waiters_ -= route.second.waiters.erase(place_of(terms.priority, turn));
  drop_if_idle(route);
}

CallId OutgoingCalls::adopt(const CallTerms& terms, std::shared_ptr<Call> call) {
  return admit(routes_.find_or_add(terms.function), terms, std::move(call));
}

CallId OutgoingCalls::admit(Routes::Entry& route, const CallTerms& terms,
                            std::shared_ptr<Call> call) {
  calls_.add(++last_call_,
             Outgoing{std::move(call), &route, terms.bytes, terms.deadline, terms.priority});
  route.second.admitted.take(terms.bytes);
  if (is_reserved(route.first)) ++reserved_;
  return last_call_;
}

bool OutgoingCalls::can_send(const Outgoing& outgoing) const {
  return sending_ && sent_count_ < kMaxCallsInFlight &&
         outgoing.route->second.sent.allows(outgoing.bytes, limits_.max_queued_bytes);
}

void OutgoingCalls::send(CallId id, Parcel& parcel, TimePoint now, Effects& effects) {
  const auto entry = calls_.find(id);
  if (entry == calls_.end()) return;
  Route& route = entry->second.route->second;
  if (route.backlog.empty() && can_send(entry->second)) {
    transmit(entry, parcel, now, effects);
    return;
  }
  parcel.keep();
  route.backlog.emplace(place_of(entry->second.priority, id), std::move(parcel));
  ++backlog_size_;
  send_backlog(now, effects);
}

void OutgoingCalls::send_backlog(TimePoint now, Effects& effects) {
  if (!sending_) return;
  while (Route* route = first_in_backlog([this](const Outgoing& call) { return can_send(call); })) {
    auto held = route->backlog.extract(route->backlog.begin());
    --backlog_size_;
    transmit(calls_.find(held.key().second), held.mapped(), now, effects);
  }
}

void OutgoingCalls::transmit(Calls::Iterator entry, Parcel& parcel, TimePoint now,
                             Effects& effects) {
  auto& [id, outgoing] = *entry;
  // The other end's limit was unknown when a call from the backlog began.
  if (outgoing.bytes > limits_.max_message_bytes) {
    const Error error = too_large(outgoing.bytes, limits_, false);
    const auto what = [&](bool) { return fmt::format("was not sent: {}", error.what()); };
    give_up(entry, error.kind(), what, effects);
    return;
  }
  auto& [function, route] = *outgoing.route;
  outgoing.sent = true;
  route.sent.take(outgoing.bytes);
  ++sent_count_;
  const FrameHeader header{.kind = FrameKind::kRequest, .call = id, .priority = outgoing.priority};
  writer_->send({header, function, outgoing.deadline}, parcel, load() > 1, now);
}

void OutgoingCalls::cancel(CallId id, TimePoint now, Effects& effects) {
  const auto entry = calls_.find(id);
  if (entry == calls_.end() || !entry->second.call) return;
  give_up(entry, ErrorKind::kCancelled, [](bool) { return "was cancelled"; }, effects);
  send_backlog(now, effects);
}

TimePoint OutgoingCalls::expire(TimePoint now, const std::function<std::string()>& trouble,
                                Effects& effects) {
  TimePoint earliest = kNever;
  std::optional<std::string> note;
  for_each_awaited([&](Calls::Iterator entry) {
    const Outgoing& outgoing = entry->second;
    if (outgoing.deadline > now) {
      earliest = std::min(earliest, outgoing.deadline);
      return;
    }
    if (!note) note = trouble();
    const auto what = [&](bool has_left) {
      return fmt::format("timed out waiting for {}{}{}",
                         has_left   ? "its reply"
                         : sending_ ? "its turn to be sent"
                                    : fmt::format("a link to '{}'", peer_),
                         note->empty() ? "" : fmt::format(" ({})", *note),
                         // That can be why its batch never filled.
                         outgoing.route->second.ran_short
                             ? "; max_queued_bytes was holding later calls back"
                             : "");
    };
    give_up(entry, ErrorKind::kTimeout, what, effects);
  });
  if (note) send_backlog(now, effects);
  return earliest;
}

void OutgoingCalls::fail_backlog(ErrorKind kind, std::string_view reason, Effects& effects) {
  const auto what = [reason](bool) { return fmt::format("was not sent: {}", reason); };
  for_each_awaited([&](Calls::Iterator entry) {
    if (!entry->second.sent) give_up(entry, kind, what, effects);
  });
}

void OutgoingCalls::fail_all(ErrorKind kind, std::string_view reason, Effects& effects) {
  const auto what = [reason](bool) { return fmt::format("ended: {}", reason); };
  for_each_awaited([&](Calls::Iterator entry) { give_up(entry, kind, what, effects); });
  effects.credit_returned = true;
}

std::optional<OutgoingCalls::Unsent> OutgoingCalls::take_unsent() {
  Route* route = first_in_backlog([](const Outgoing&) { return true; });
  if (route == nullptr) return std::nullopt;
  auto& [place, parcel] = *route->backlog.begin();
  const auto entry = calls_.find(place.second);
  Outgoing& outgoing = entry->second;
  Unsent unsent{std::move(outgoing.call),
                outgoing.route->first,
                {{}, outgoing.bytes, outgoing.deadline, outgoing.priority},
                std::move(parcel)};
  forget(entry);
  return unsent;
}

void OutgoingCalls::forget(Calls::Iterator entry) {
  const Outgoing& outgoing = entry->second;
  Route& route = outgoing.route->second;
  route.admitted.give_back(outgoing.bytes);
  if (is_reserved(outgoing.route->first)) --reserved_;
  if (outgoing.sent) {
    route.sent.give_back(outgoing.bytes);
    --sent_count_;
  } else {
    backlog_size_ -= route.backlog.erase(place_of(outgoing.priority, entry->first));
  }
  drop_if_idle(*outgoing.route);
  calls_.erase(entry);
}

void OutgoingCalls::drop_if_idle(Routes::Entry& route) {
  if (routes_.size() > kIdleFunctionsKept && route.second.admitted.unused() &&
      route.second.waiters.empty()) {
    routes_.erase(route.first);
  }
}

bool OutgoingCalls::is_awaited() const {
  return std::ranges::any_of(calls_, [](const auto& entry) { return !!entry.second.call; });
}

std::string OutgoingCalls::describe(const Outgoing& outgoing) const {
  return fmt::format("the call to '{}' on '{}'", outgoing.route->first, peer_);
}

}  // namespace oxcart::rpc
