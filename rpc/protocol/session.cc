#include "protocol/session.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "os/memory.h"

namespace oxcart::rpc {
namespace {

// An idle function's entry is kept for its next call, unless names are being made up as they go.
constexpr std::size_t kIdleFunctionsKept = 64;

template <typename T>
typename NameMap<T>::value_type& find_or_add(NameMap<T>& map, std::string_view name) {
  const auto found = map.find(name);
  return found != map.end() ? *found : *map.try_emplace(std::string(name)).first;
}

std::uint64_t to_timeout(TimePoint deadline, TimePoint now) {
  return deadline == kNever ? kNoTimeout : std::max(deadline - now, Duration::zero()).count();
}

TimePoint to_deadline(std::uint64_t timeout_ns, TimePoint now) {
  return after(now, Duration(std::min<std::uint64_t>(timeout_ns, Duration::max().count())));
}

}  // namespace

Session::Session(std::string peer, const Limits& own_limits)
    : peer_(std::move(peer)), own_limits_(own_limits) {}

void Session::open(FrameSink& sink, const Limits& agreed, TimePoint now, Endings& ended) {
  wire_ = Wire{};
  wire_->sink = &sink;
  wire_->limits = agreed;
  send_backlog(now, ended);
}

void Session::lose(std::string_view reason, Endings& ended) {
  if (!wire_) return;
  for (const auto& [ticket, incoming] : wire_->incoming) incoming.abandoned->store(true);
  for (auto next = outgoing_.begin(); next != outgoing_.end();) {
    const auto entry = next++;
    Outgoing& outgoing = entry->second;
    if (outgoing.call) {
      // A goodbye's acknowledgement is final: the other end read nothing after it.
      const bool unread =
          wire_->heard_goodbye && outgoing.sequence > wire_->sequencer.acknowledged();
      ended.push_back(
          {std::move(outgoing.call),
           Error(ErrorKind::kPeerLost, fmt::format("{} was lost: {}", describe(outgoing), reason),
                 outgoing.sequence != 0 && !unread)});
    }
    forget(entry);
  }
  wire_.reset();
}

void Session::say_goodbye(const Error& reason, Endings& ended) {
  for (auto next = outgoing_.begin(); next != outgoing_.end();) {
    const auto entry = next++;
    Outgoing& outgoing = entry->second;
    if (outgoing.call) {
      const ErrorKind kind =
          reason.kind() == ErrorKind::kOther ? ErrorKind::kCancelled : reason.kind();
      ended.push_back({std::move(outgoing.call),
                       Error(kind, fmt::format("{} ended: {}", describe(outgoing), reason.what()),
                             outgoing.sequence != 0)});
    }
    forget(entry);
  }
  if (wire_) emit_bare(FrameKind::kGoodbye, 0);
  lose(reason.what(), ended);
}

std::optional<CallId> Session::begin_call(std::string_view function, std::uint64_t bytes,
                                          TimePoint deadline, std::shared_ptr<Call> call) {
  if (const std::optional<Error> error = check_size(bytes, false)) throw Error(*error);
  auto& route = find_or_add(routes_, function);
  if (!route.second.admitted.allows(bytes, limits().max_queued_bytes)) {
    route.second.ran_short = true;
    return std::nullopt;
  }
  if (route.second.admitted.unused()) route.second.ran_short = false;
  route.second.admitted.take(bytes);
  outgoing_.emplace(++last_call_, Outgoing{std::move(call), &route, bytes, deadline});
  return last_call_;
}

void Session::send_call(CallId id, Parcel& parcel, TimePoint now, Endings& ended) {
  const auto entry = outgoing_.find(id);
  if (entry == outgoing_.end()) return;
  Route& route = entry->second.route->second;
  if (wire_ && route.backlog.empty() &&
      route.sent.allows(entry->second.bytes, wire_->limits.max_queued_bytes)) {
    transmit(entry, parcel, now, ended);
    return;
  }
  for (Cargo& cargo : parcel.blocks) {
    if (cargo.copy || cargo.placement) continue;
    cargo.copy = copy_to_block(cargo.bytes).data;
    cargo.bytes = {cargo.copy.get(), cargo.bytes.size()};
  }
  route.backlog.emplace(
      id, Held{std::string(parcel.schema), std::string(parcel.body), std::move(parcel.blocks)});
  ++backlog_size_;
}

void Session::transmit(OutgoingMap::iterator entry, Parcel& parcel, TimePoint now, Endings& ended) {
  Outgoing& outgoing = entry->second;
  // The other end's limit was unknown when a call from the backlog began.
  if (std::optional<Error> error = check_size(outgoing.bytes, false)) {
    give_up(entry, std::move(*error), ended);
    return;
  }
  const FrameHeader header{.kind = FrameKind::kRequest,
                           .call = entry->first,
                           .timeout_ns = to_timeout(outgoing.deadline, now)};
  outgoing.sequence = emit(header, outgoing.route->first, parcel, outgoing_.size() > 1);
  outgoing.route->second.sent.take(outgoing.bytes);
}

// Oldest first, across the functions that have credit.
void Session::send_backlog(TimePoint now, Endings& ended) {
  while (backlog_size_ > 0) {
    Route* oldest = nullptr;
    for (auto& [function, route] : routes_) {
      if (route.backlog.empty()) continue;
      const CallId id = route.backlog.begin()->first;
      if (route.sent.allows(outgoing_.at(id).bytes, wire_->limits.max_queued_bytes) &&
          (oldest == nullptr || id < oldest->backlog.begin()->first)) {
        oldest = &route;
      }
    }
    if (oldest == nullptr) return;
    const auto held = oldest->backlog.extract(oldest->backlog.begin());
    --backlog_size_;
    Parcel parcel{held.mapped().schema, held.mapped().body, std::move(held.mapped().blocks)};
    transmit(outgoing_.find(held.key()), parcel, now, ended);
  }
}

void Session::cancel(CallId id, Endings& ended) {
  const auto entry = outgoing_.find(id);
  if (entry == outgoing_.end() || !entry->second.call) return;
  give_up(entry,
          Error(ErrorKind::kCancelled, describe(entry->second) + " was cancelled",
                entry->second.sequence != 0),
          ended);
}

TimePoint Session::expire(TimePoint now, std::string_view trouble, Endings& ended) {
  TimePoint earliest = kNever;
  for (auto next = outgoing_.begin(); next != outgoing_.end();) {
    const auto entry = next++;
    const Outgoing& outgoing = entry->second;
    if (!outgoing.call) continue;
    if (outgoing.deadline > now) {
      earliest = std::min(earliest, outgoing.deadline);
      continue;
    }
    const bool sent = outgoing.sequence != 0;
    const std::string awaited = sent    ? "its reply"
                                : wire_ ? "its turn to be sent"
                                        : fmt::format("a link to '{}' ({})", peer_, trouble);
    // That can be why its batch never filled.
    const std::string_view hint =
        outgoing.route->second.ran_short ? "; max_queued_bytes was holding later calls back" : "";
    give_up(entry,
            Error(ErrorKind::kTimeout,
                  fmt::format("{} timed out waiting for {}{}", describe(outgoing), awaited, hint),
                  sent),
            ended);
  }
  return earliest;
}

void Session::give_up(OutgoingMap::iterator entry, Error error, Endings& ended) {
  ended.push_back({std::move(entry->second.call), std::move(error)});
  if (entry->second.sequence != 0) {
    emit_bare(FrameKind::kCancel, entry->first);
  } else {
    forget(entry);
  }
}

void Session::forget(OutgoingMap::iterator entry) {
  const Outgoing& outgoing = entry->second;
  auto& [function, route] = *outgoing.route;
  route.admitted.give_back(outgoing.bytes);
  if (outgoing.sequence != 0) {
    route.sent.give_back(outgoing.bytes);
  } else {
    backlog_size_ -= route.backlog.erase(entry->first);
  }
  if (route.admitted.unused() && routes_.size() > kIdleFunctionsKept) {
    routes_.erase(routes_.find(function));
  }
  outgoing_.erase(entry);
}

Session::Arrival Session::receive_request(Frame& frame, std::atomic<bool>& abandoned,
                                          TimePoint now) {
  const FrameHeader& header = frame.header;
  wire_->sequencer.check(header);
  frame.message.schema = wire_->schemas_in.resolve({header.schema_slot, frame.schema});
  const std::uint64_t bytes = message_bytes(frame.message);
  auto& credit = find_or_add(wire_->credits_in, frame.name);
  if (!credit.second.allows(bytes, wire_->limits.max_queued_bytes)) {
    throw ProtocolError(fmt::format("a call to '{}' came without credit", printable(frame.name)));
  }
  if (!wire_->tickets.emplace(header.call, ++last_ticket_).second) {
    throw ProtocolError(fmt::format("call {} came twice", header.call));
  }
  credit.second.take(bytes);
  wire_->incoming.emplace(last_ticket_, Incoming{&credit, bytes, &abandoned, header.call});
  if (wire_->sequencer.owes_ack()) emit_bare(FrameKind::kAck, 0);
  return {last_ticket_, to_deadline(header.timeout_ns, now)};
}

std::optional<Error> Session::check_size(std::uint64_t bytes, bool has_run) const {
  if (bytes <= limits().max_message_bytes) return std::nullopt;
  return Error(ErrorKind::kEncode,
               fmt::format("a message of {} bytes is past max_message_bytes, which is {}", bytes,
                           limits().max_message_bytes),
               has_run);
}

void Session::reply(Ticket ticket, Parcel& parcel) { answer(ticket, FrameKind::kReply, parcel); }

void Session::fail(Ticket ticket, const Error& error) {
  const std::string body = encode_error(error);
  Parcel parcel{{}, body, {}};
  answer(ticket, FrameKind::kError, parcel);
}

void Session::answer(Ticket ticket, FrameKind kind, Parcel& parcel) {
  if (!wire_) return;
  const auto entry = wire_->incoming.find(ticket);
  if (entry == wire_->incoming.end()) return;  // It came over an earlier connection.
  const Incoming incoming = entry->second;
  wire_->incoming.erase(entry);
  wire_->tickets.erase(incoming.call);
  auto& [function, credit] = *incoming.credit;
  credit.give_back(incoming.bytes);
  if (credit.unused() && wire_->credits_in.size() > kIdleFunctionsKept) {
    wire_->credits_in.erase(wire_->credits_in.find(function));
  }
  emit({.kind = kind, .call = incoming.call}, {}, parcel, !wire_->incoming.empty());
}

void Session::receive(Frame& frame, TimePoint now, Endings& ended) {
  wire_->sequencer.check(frame.header);
  switch (frame.header.kind) {
    case FrameKind::kReply:
    case FrameKind::kError:
      receive_answer(frame, now, ended);
      break;
    case FrameKind::kCancel:
      // An unknown call is one whose answer has crossed this frame.
      if (const auto found = wire_->tickets.find(frame.header.call);
          found != wire_->tickets.end()) {
        wire_->incoming.at(found->second).abandoned->store(true);
      }
      break;
    case FrameKind::kGoodbye:
      wire_->heard_goodbye = true;
      break;
    case FrameKind::kAck:
    case FrameKind::kRequest:
      break;
  }
  if (wire_->sequencer.owes_ack()) emit_bare(FrameKind::kAck, 0);
}

void Session::receive_answer(Frame& frame, TimePoint now, Endings& ended) {
  const auto entry = outgoing_.find(frame.header.call);
  if (entry == outgoing_.end() || entry->second.sequence == 0) {
    throw ProtocolError(
        fmt::format("an answer came to call {}, which is not in flight", frame.header.call));
  }
  std::variant<Message, Error> outcome;
  if (frame.header.kind == FrameKind::kError) {
    outcome = decode_error(frame.message.body);
  } else {
    frame.message.schema = wire_->schemas_in.resolve({frame.header.schema_slot, frame.schema});
    outcome = std::move(frame.message);
  }
  if (entry->second.call) ended.push_back({std::move(entry->second.call), std::move(outcome)});
  forget(entry);
  send_backlog(now, ended);
}

std::uint64_t Session::emit(FrameHeader header, std::string_view name, Parcel& parcel,
                            bool more_soon) {
  const SchemaTable::Reference schema = wire_->schemas_out.refer(parcel.schema);
  parcel.schema = schema.bytes;
  header.name_bytes = static_cast<std::uint8_t>(name.size());
  header.schema_slot = schema.slot;
  header.block_count = static_cast<std::uint32_t>(parcel.blocks.size());
  header.schema_bytes = parcel.schema.size();
  header.body_bytes = parcel.body.size();
  wire_->sequencer.stamp(header);
  wire_->sink->send(header, name, parcel, more_soon);
  return header.sequence;
}

void Session::emit_bare(FrameKind kind, CallId call) {
  Parcel nothing;
  emit({.kind = kind, .call = call}, {}, nothing, false);
}

bool Session::is_busy() const {
  return (wire_ && !wire_->incoming.empty()) ||
         std::ranges::any_of(outgoing_, [](const auto& entry) { return !!entry.second.call; });
}

std::string Session::describe(const Outgoing& outgoing) const {
  return fmt::format("the call to '{}' on '{}'", outgoing.route->first, peer_);
}

}  // namespace oxcart::rpc
