#include "protocol/link_protocol.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>

namespace oxcart::rpc {
namespace {

// A replica that was busy is tried again after this.
constexpr Duration kLoadHoldsFor = std::chrono::milliseconds(250);

TimePoint to_deadline(std::uint64_t timeout_ns, TimePoint now) {
  return after(now, Duration(std::min<std::uint64_t>(timeout_ns, Duration::max().count())));
}

[[noreturn]] void throw_not_agreed(FrameKind kind) {
  throw ProtocolError(fmt::format("frame kind {} was not agreed on", static_cast<int>(kind)));
}

CallMode mode_of(const FrameHeader& request) {
  const std::uint32_t mode = request.load & ~kMayMove;
  if (mode > static_cast<std::uint32_t>(CallMode::kInSession)) {
    throw ProtocolError(fmt::format("a request has the unknown mode {}", request.load));
  }
  return static_cast<CallMode>(mode);
}

Request::Status cause_of_cancel(const FrameHeader& header) {
  return header.load == 1 ? Request::Status::kExpired : Request::Status::kCancelled;
}

}  // namespace

LinkProtocol::StreamState::StreamState(const Agreement& agreement, Adopt adopt, TimePoint now)
    : id(agreement.attempt),
      instance(agreement.instance),
      limits(agreement.limits),
      resumable(!adopt),
      ungranted((agreement.features & kFeatureGrants) != 0 ? std::optional(ungranted_bytes(limits))
                                                           : std::nullopt),
      has_modes((agreement.features & kFeatureStreams) != 0),
      attempt(agreement.attempt),
      writer(resumable),
      decoder(std::make_shared<FrameDecoder>(limits.max_message_bytes, std::move(adopt))),
      incoming(writer, limits.max_queued_bytes, ungranted),
      failure_detector(limits.dead_after, now) {}

LinkProtocol::LinkProtocol(std::string peer, const Limits& own_limits, CallId last_call,
                           bool is_supervised)
    : peer_(std::move(peer)),
      own_limits_(own_limits),
      is_supervised_(is_supervised),
      outgoing_(peer_, own_limits, last_call) {}

bool LinkProtocol::is_with(std::uint64_t instance) const {
  return stream_ && stream_->instance == instance;
}

// Shared memory cannot be blocked, so another connection would not help there.
bool LinkProtocol::is_sound(std::uint64_t instance, TimePoint now) const {
  return is_with(instance) && state_ != State::kCut &&
         !(stream_->resumable && stream_->failure_detector.is_in_doubt(now));
}

void LinkProtocol::check_offer(const Offer& offer, TimePoint now) const {
  const bool is_held =
      stream_ && (state_ != State::kCut || stream_->failure_detector.is_in_grace(now));
  if ((is_held && !is_with(offer.instance)) ||
      (accepted_ && accepted_->instance != offer.instance)) {
    throw Refused(fmt::format("the name '{}' is taken by another live peer", peer_));
  }
  if (!is_with(offer.instance)) return;
  // The leader's latest attempt wins. A leader keeps a link in shared memory, since it would have
  // seen that link end.
  if (offer.leaders ? offer.attempt <= stream_->attempt : !stream_->resumable) {
    throw Overtaken("the two peers are linked already");
  }
}

ResumePoint LinkProtocol::accept(const Offer& offer, TimePoint now, Effects& effects) {
  check_offer(offer, now);
  accepted_ = {offer.instance, offer.attempt};
  if (!is_with(offer.instance) || !stream_->resumable) return {};
  if (offer.leaders && offer.leaders->stream != stream_->id) return {};
  if (state_ != State::kCut) {
    cut("a new connection is taking its place", now, effects);
    was_orderly_ = true;
  }
  if (!stream_) return {};
  return {stream_->id, stream_->decoder->position()};
}

void LinkProtocol::forgo(std::uint64_t attempt) {
  if (accepted_ && accepted_->attempt == attempt) accepted_.reset();
}

std::shared_ptr<FrameDecoder> LinkProtocol::attach(
    ByteSink& sink, const Agreement& agreement, Adopt adopt, TimePoint now, Effects& effects,
    std::span<const FunctionList::Change> functions) {
  if (!accepted_ || accepted_->attempt != agreement.attempt) {
    throw Overtaken("a later connection has taken its place");
  }
  accepted_.reset();
  if (!agreement.resumes) {
    if (stream_) {
      const std::string why = is_with(agreement.instance) ? "the other peer had given up the link"
                                                          : "the peer has restarted";
      drop_stream(why, effects);
    }
    stream_ = std::make_unique<StreamState>(agreement, std::move(adopt), now);
    ++stream_count_;
    list_functions(functions);
  } else if (!is_with(agreement.instance) || stream_->id != agreement.resumes->stream) {
    throw Overtaken("the link ended during the handshake");
  }
  try {
    stream_->writer.attach(sink, agreement.resumes ? agreement.resumes->position : 0, now);
  } catch (const ProtocolError& error) {
    end(fmt::format("it broke the protocol: {}", error.what()), effects);
    throw;
  }
  state_ = State::kOpening;
  stream_->attempt = agreement.attempt;
  stream_->failure_detector.on_attached(now);
  return stream_->decoder;
}

void LinkProtocol::cut(std::string_view reason, TimePoint now, Effects& effects,
                       std::uint64_t read_at_most) {
  if (!stream_ || state_ == State::kCut) return;
  stream_->writer.detach();
  stream_->read_at_most = read_at_most;
  if (!(stream_->resumable || is_supervised_) || state_ == State::kClosing) {
    drop_stream(state_ == State::kClosing ? "this peer was closed" : reason, effects);
    return;
  }
  state_ = State::kCut;
  last_error_ = reason;
  was_orderly_ = is_supervised_;  // Its supervisor reports it.
  outgoing_.pause();
  stream_->incoming.set_cut(true, effects);
  note_header_heard(now);
  stream_->failure_detector.on_cut(now);
}

void LinkProtocol::on_exit(std::string_view cause, Effects& effects) {
  if (!stream_) return;
  drop_stream(cause, effects);
  was_orderly_ = true;
}

void LinkProtocol::on_redial(FailureDetector::Redial redial) {
  if (stream_) stream_->failure_detector.on_redial(redial);
}

void LinkProtocol::end(std::string_view reason, Effects& effects) {
  if (!stream_) return;
  stream_->writer.finish_now(reason);
  drop_stream(reason, effects);
}

void LinkProtocol::drop_stream(std::string_view reason, Effects& effects) {
  last_error_ = reason;
  was_orderly_ = false;
  stream_->writer.detach();
  stream_->incoming.abandon_all(effects);
  outgoing_.close(last_error_, stream_->read_at_most, !stream_->resumable, effects);
  past_traffic_ = total_traffic();
  stream_.reset();
  state_ = State::kDown;
}

void LinkProtocol::say_goodbye(const Error& reason, TimePoint now, Effects& effects) {
  outgoing_.fail_all(reason, effects);
  outgoing_.pause();
  if (state_ == State::kCut) {
    end(reason.what(), effects);
    was_orderly_ = true;
  }
  if (!stream_) return;
  state_ = State::kClosing;
  stream_->incoming.abandon_all(effects);
  stream_->writer.finish(now);
}

TimePoint LinkProtocol::tick(TimePoint now, Effects& effects) {
  if (!stream_) return kNever;
  FrameWriter& writer = stream_->writer;
  const Outbox& outbox = writer.outbox();
  if (stream_->failure_detector.take_beat(now) && writer.is_attached() && outbox.unwritten() == 0) {
    writer.send_now(FrameKind::kAck);
  }
  const double dead_after = in_seconds(stream_->limits.dead_after);
  const std::string cut_by = state_ == State::kCut ? last_error_ + ", and " : "";
  switch (stream_->failure_detector.examine(now, outbox.written() + outbox.acknowledged(),
                                            writer.is_attached() && writer.has_unwritten())) {
    case FailureDetector::Finding::kAlive:
      break;
    case FailureDetector::Finding::kMissing:
      if (!is_supervised_) outgoing_.give_up_sent(cut_by + "the peer has not come back", effects);
      break;
    case FailureDetector::Finding::kGone:
      if (!is_supervised_) end(cut_by + "the peer is no longer at its address", effects);
      break;
    case FailureDetector::Finding::kSilent:
      end(fmt::format("{}nothing was heard for dead_after, which is {:g} s", cut_by, dead_after),
          effects);
      break;
    case FailureDetector::Finding::kStalled:
      end(fmt::format("nothing was read for {:g} s", FailureDetector::kStallFactor * dead_after),
          effects);
      break;
  }
  return stream_ ? stream_->failure_detector.next_due(now) : kNever;
}

void LinkProtocol::flush(TimePoint now) {
  if (stream_) stream_->writer.flush(now);
}

void LinkProtocol::on_heard(TimePoint now) {
  if (!stream_) return;
  stream_->failure_detector.on_heard(now);
  note_header_heard(now);
}

// On a resume, the other end updates the timeout in each header that this end has not begun to
// read. A timeout that has been read counts from now.
void LinkProtocol::note_header_heard(TimePoint now) {
  const std::uint64_t timeout_at = stream_->writer.received() + offsetof(FrameHeader, timeout_ns);
  if (stream_->decoder->position() > timeout_at) {
    stream_->header_heard_at = std::min(stream_->header_heard_at, now);
  }
}

TimePoint LinkProtocol::begin_frame(const Frame& frame, TimePoint now, Effects& effects) {
  FrameWriter& writer = stream_->writer;
  stream_->failure_detector.on_heard(now);
  stream_->placed_bytes += frame.placed_bytes;
  if (state_ != State::kClosing) writer.set_received(frame.end);
  writer.acknowledge(frame.header.ack, now, [&](const FrameWriter::Receipt& receipt) {
    if (receipt.item_cost > 0) {
      stream_->incoming.on_item_arrived(receipt.call, receipt.item_cost);
    } else if (!receipt.is_request) {
      stream_->incoming.on_answer_read(receipt.call, effects);
    }
  });
  // Only the frames that wait in no lane can fill the outbox past the window.
  if (writer.outbox().held() > 2 * SendWindow::kLargest) {
    throw ProtocolError("it goes on sending, and acknowledges nothing");
  }
  if (state_ == State::kOpening && frame.header.kind != FrameKind::kGoodbye &&
      frame.header.kind != FrameKind::kFunctions) {
    state_ = State::kUp;
    stream_->incoming.set_cut(false, effects);
    outgoing_.open(writer, {stream_->limits, stream_->ungranted, stream_->has_modes}, now, effects);
  }
  return std::min(now, std::exchange(stream_->header_heard_at, kNever));
}

// The other end pauses a flow when a window of answers is unacknowledged, so no more may be.
void LinkProtocol::end_frame(const Frame& frame) {
  FrameWriter& writer = stream_->writer;
  const std::uint64_t most = std::min(kMaxContentBytes, stream_->limits.max_queued_bytes);
  if (frame.header.kind != FrameKind::kAck && writer.unreported() >= (frame.was_long ? 1 : most)) {
    writer.send_now(FrameKind::kAck);
  }
}

std::optional<LinkProtocol::Arrival> LinkProtocol::receive_request(Frame& frame,
                                                                   std::atomic<bool>& abandoned,
                                                                   TimePoint now,
                                                                   Effects& effects) {
  const TimePoint heard_at = begin_frame(frame, now, effects);
  if (state_ == State::kClosing) return std::nullopt;
  frame.message.schema = stream_->schemas.resolve({frame.header.slot, frame.schema});
  end_frame(frame);
  const TimePoint deadline = frame.was_long ? stream_->incoming.close_transfer(frame.transfer_slot)
                                            : to_deadline(frame.header.timeout_ns, heard_at);
  const CallId call = frame.header.call;
  const CallMode mode = stream_->has_modes ? mode_of(frame.header) : CallMode::kCall;
  return Arrival{{stream_count_, call},
                 deadline,
                 stream_->incoming.add(frame, abandoned),
                 mode,
                 mode == CallMode::kStream ? stream_->incoming.add_items(call) : nullptr};
}

void LinkProtocol::receive(Frame& frame, TimePoint now, Effects& effects) {
  const TimePoint heard_at = begin_frame(frame, now, effects);
  const std::uint16_t slot = frame.header.slot;
  switch (frame.header.kind) {
    case FrameKind::kReply:
    case FrameKind::kError:
      if (state_ != State::kClosing) receive_answer(frame, now, effects);
      break;
    case FrameKind::kLongRequest:
    case FrameKind::kLongReply:
    case FrameKind::kLongItem:
      open_transfer(frame, heard_at);
      break;
    case FrameKind::kItem:
    case FrameKind::kItemsRead:
      if (state_ != State::kClosing) receive_about_items(frame, now, effects);
      break;
    case FrameKind::kPiece:
      stream_->incoming.update_transfer(slot, stream_->decoder->announced(slot));
      break;
    case FrameKind::kAbort:
      stream_->incoming.close_transfer(slot);
      break;
    case FrameKind::kCancel:
      stream_->incoming.abandon(frame.header.call, cause_of_cancel(frame.header), effects);
      break;
    case FrameKind::kNotice:
      receive_notice(frame, effects);
      break;
    case FrameKind::kFunctions:
    case FrameKind::kAsk:
    case FrameKind::kGrant:
    case FrameKind::kRecall:
    case FrameKind::kRelease:
      if (state_ != State::kClosing) receive_about_grants(frame, now, effects);
      break;
    case FrameKind::kGoodbye: {
      const std::string_view why = frame.message.body.substr(0, kMaxReasonBytes);
      stream_->read_at_most = 0;  // It has acknowledged all that it will act on.
      drop_stream(
          why.empty() ? "the peer was closed" : "the peer dropped the link: " + printable(why),
          effects);
      was_orderly_ = why.empty();
      return;
    }
    case FrameKind::kRequest:
    case FrameKind::kAck:
      break;
  }
  end_frame(frame);
}

void LinkProtocol::receive_about_items(Frame& frame, TimePoint now, Effects& effects) {
  const FrameHeader& header = frame.header;
  if (!stream_->has_modes) throw_not_agreed(header.kind);
  if (header.kind == FrameKind::kItemsRead) {
    return stream_->incoming.on_items_read(header.call, header.load, effects);
  }
  frame.message.schema = stream_->schemas.resolve({header.slot, frame.schema});
  effects.item_for = outgoing_.on_item(header.call, item_cost(message_bytes(frame.message)), now);
}

void LinkProtocol::receive_notice(const Frame& frame, Effects& effects) {
  Notice notice = Notice::decode(frame.message.body);
  if (notice.kind == Notice::Kind::kDraining) {
    stream_->other_end_drains = true;
    effects.credit_returned = true;  // Callers that wait for credit may choose another peer.
    return;
  }
  stream_->notice_bytes +=
      sizeof notice + notice.addresses.size() * sizeof(Address) + frame.message.body.size();
  stream_->notices.push_back(std::move(notice));
}

void LinkProtocol::receive_about_grants(const Frame& frame, TimePoint now, Effects& effects) {
  constexpr std::uint64_t kLargestGrant = std::uint64_t{1} << 45;
  const FrameKind kind = frame.header.kind;
  const std::uint64_t bytes = frame.header.call;
  if (!stream_->ungranted) throw_not_agreed(kind);
  if (kind == FrameKind::kFunctions) {
    return outgoing_.on_listed(FunctionList::Change::decode(frame), now, effects);
  }
  if (kind == FrameKind::kRecall) return outgoing_.on_recalled(frame.name);
  if (kind == FrameKind::kGrant) {
    if (bytes == 0 || bytes > kLargestGrant) {
      throw ProtocolError(fmt::format("it grants {} bytes", bytes));
    }
    return outgoing_.on_granted(frame.name, bytes, now, effects);
  }
  if (kind == FrameKind::kRelease) {
    stream_->incoming.on_released(frame.name, bytes);
  } else if (bytes > Credit().held_with(limits().max_message_bytes)) {
    throw ProtocolError(fmt::format("it asks for {} bytes", bytes));
  }
  effects.is_for_budget = true;
}

void LinkProtocol::open_transfer(const Frame& head, TimePoint heard_at) {
  FrameDecoder& decoder = *stream_->decoder;
  const FrameKind kind = head.header.kind;
  if (kind == FrameKind::kLongItem && !stream_->has_modes) throw_not_agreed(kind);
  if (kind != FrameKind::kLongRequest) {
    outgoing_.expect_answer(head.header.call);
    return decoder.open_transfer(head, limits().max_message_bytes);
  }
  IncomingCalls& incoming = stream_->incoming;
  // A peer that is closing has forgotten its grants, and ignores the request once it has come.
  if (state_ == State::kClosing) return decoder.open_transfer(head, limits().max_message_bytes);
  decoder.open_transfer(head, incoming.room_for(head.name));
  incoming.open_transfer(head, decoder.announced(head.header.slot),
                         to_deadline(head.header.timeout_ns, heard_at));
}

void LinkProtocol::receive_answer(Frame& frame, TimePoint now, Effects& effects) {
  const auto end_with = [&](std::optional<ErrorKind> kind, auto&& outcome) {
    if (std::shared_ptr<CallState> call =
            outgoing_.on_answer(frame.header.call, kind, now, effects)) {
      effects.ended.emplace_back(std::move(call), std::forward<decltype(outcome)>(outcome));
    }
  };
  if (frame.header.kind == FrameKind::kError) {
    const Error error = decode_error(frame.message.body);
    end_with(error.kind(), error);
  } else {
    frame.message.schema = stream_->schemas.resolve({frame.header.slot, frame.schema});
    end_with(std::nullopt, std::move(frame.message));
  }
  if (outgoing_.has_backlog()) outgoing_.send_backlog(now, effects);
  const std::uint64_t load = frame.header.load;
  stream_->others_load = load - std::min<std::uint64_t>(load, outgoing_.load());
  stream_->load_expiry = now + kLoadHoldsFor;
}

void LinkProtocol::copy_borrowed(CallId id) {
  if (stream_) stream_->writer.copy_borrowed(id);
}

void LinkProtocol::reply(RequestId request, OutgoingMessage& message, std::uint32_t load,
                         TimePoint now) {
  answer(request, {.kind = FrameKind::kReply, .load = load}, message, now);
}

void LinkProtocol::fail(RequestId request, const Error& error, std::uint32_t load, TimePoint now) {
  const std::string body = encode_error(error);
  OutgoingMessage message{{}, body};
  answer(request, {.kind = FrameKind::kError, .load = load}, message, now);
}

void LinkProtocol::send_item(RequestId request, OutgoingMessage& message, TimePoint now) {
  if (stream_ && request.stream == stream_count_) {
    stream_->incoming.send_item(request.call, message, now);
  }
}

void LinkProtocol::answer(RequestId request, FrameHeader header, OutgoingMessage& message,
                          TimePoint now) {
  header.call = request.call;
  if (stream_ && request.stream == stream_count_) stream_->incoming.answer(header, message, now);
}

Request::Status LinkProtocol::why_abandoned(RequestId request) {
  return stream_ && request.stream == stream_count_ ? stream_->incoming.why_abandoned(request.call)
                                                    : Request::Status::kCallerLost;
}

void LinkProtocol::list_functions(std::span<const FunctionList::Change> changes) {
  if (!stream_ || !stream_->ungranted) return;
  for (const FunctionList::Change& change : changes) {
    stream_->writer.send_now(change.header(), change.names);
  }
}

void LinkProtocol::carry_out(const Budget::Command& command) {
  if (command.caller.stream != stream() || state_ == State::kClosing) return;
  if (command.bytes > 0) return stream_->incoming.grant(command.function, command.bytes);
  stream_->writer.send_about(command.function, FrameKind::kRecall);
}

void LinkProtocol::send_notice(const Notice& notice) {
  // A third peer can cause notices, and must not be able to overfill this link with them.
  if (!stream_ || stream_->writer.outbox().held() > SendWindow::kLargest / 2 * 3) return;
  stream_->writer.send_now(FrameKind::kNotice, 0, notice.encode());
}

void LinkProtocol::announce_drain() {
  if (stream_ && !std::exchange(stream_->has_announced_drain, true)) {
    send_notice({Notice::Kind::kDraining});
  }
}

std::vector<Notice> LinkProtocol::take_notices() {
  if (!stream_) return {};
  stream_->notice_bytes = 0;
  return std::exchange(stream_->notices, {});
}

std::uint64_t LinkProtocol::load(TimePoint now) const {
  return outgoing_.load() + (stream_ && now < stream_->load_expiry ? stream_->others_load : 0);
}

std::optional<Replica> LinkProtocol::as_replica(std::string_view function, TimePoint now) {
  if (!takes_calls()) return std::nullopt;
  Replica replica = outgoing_.as_replica(function, now);
  replica.load = load(now);
  return replica;
}

bool LinkProtocol::is_busy() const {
  return (stream_ && stream_->incoming.unanswered() > 0) || has_unwritten() ||
         outgoing_.is_awaited();
}

Traffic LinkProtocol::traffic() const {
  if (!stream_) return {};
  return {stream_->writer.bytes_sent(), stream_->writer.received() + stream_->placed_bytes};
}

}  // namespace oxcart::rpc
