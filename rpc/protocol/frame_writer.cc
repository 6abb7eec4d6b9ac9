#include "protocol/frame_writer.h"

#include <algorithm>
#include <array>
#include <cstddef>
#include <iterator>

#include "os/memory.h"
#include "protocol/credit.h"

namespace oxcart::rpc {
namespace {

// What one flush may write. Its caller holds the link meanwhile, and other links wait.
constexpr std::uint64_t kBytesPerFlush = 1 << 20;
constexpr std::size_t kMaxDeferredBytes = 4096;

using Backlog = ByteSink::Backlog;

bool is_request(const FrameHeader& header) { return header.kind == FrameKind::kRequest; }

std::uint64_t time_left(TimePoint deadline, TimePoint now) {
  return deadline == kNever ? kNoTimeout : std::max(deadline - now, Duration::zero()).count();
}

void describe(FrameHeader& header, std::string_view name, std::string_view schema,
              const OutgoingMessage& message) {
  header.name_bytes = static_cast<std::uint8_t>(name.size());
  header.block_count = static_cast<std::uint32_t>(message.blocks.size());
  header.schema_bytes = schema.size();
  header.body_bytes = message.body.size();
}

}  // namespace

void FrameWriter::attach(ByteSink& sink, std::uint64_t position, TimePoint now) {
  outbox_.rewind(position);
  for (const auto& [at, deadline] : timeouts_) {
    if (at >= position) outbox_.overwrite(at, bytes_of(time_left(deadline, now)));
  }
  sink_ = &sink;
  window_ = {};                          // The route may have changed.
  emit_bare({.kind = FrameKind::kAck});  // It tells the other end that the handshake has ended.
  flush(now);
}

bool FrameWriter::has_room() const {
  return outbox_.unwritten() < kMaxContentBytes && outbox_.held() < window_.bytes();
}

void FrameWriter::send(const Envelope& envelope, OutgoingMessage& message, bool more_soon,
                       TimePoint now) {
  if (end_ != End::kOpen) return;
  const std::uint64_t bytes = message.content_bytes();
  if (has_waiting() || bytes > kMaxContentBytes || !has_room()) {
    wait_in_lane(envelope, message);
    flush(now);
    return;
  }
  const bool deferred =
      more_soon && bytes <= kMaxDeferredBytes && sink_ != nullptr && sink_->defer();
  emit_whole(stamp(envelope.header, envelope.deadline, now), envelope.function, message,
             deferred ? nullptr : sink_);
  window_.on_sent(outbox_.end(), outbox_.held(), now);
  if (!deferred) write_out(Backlog::kNone);
}

// A request's header must be the next thing to be emitted.
FrameHeader FrameWriter::stamp(FrameHeader header, TimePoint deadline, TimePoint now) {
  if (!is_request(header)) return header;
  header.timeout_ns = time_left(deadline, now);
  if (outbox_.is_resumable() && deadline != kNever) {
    timeouts_.push_back({outbox_.end() + offsetof(FrameHeader, timeout_ns), deadline});
  }
  return header;
}

void FrameWriter::send_now(FrameKind kind, CallId call, std::string_view body) {
  send_now({.kind = kind, .body_bytes = body.size(), .call = call}, body);
}

void FrameWriter::send_now(const FrameHeader& header, std::string_view rest) {
  if (end_ == End::kFinished) return;
  emit_bare(header, rest);
  write_out(has_waiting() ? Backlog::kPaused : Backlog::kNone);
}

void FrameWriter::send_about(std::string_view function, FrameKind kind, std::uint64_t bytes,
                             std::int32_t priority) {
  const auto name_bytes = static_cast<std::uint8_t>(function.size());
  send_now({.kind = kind, .name_bytes = name_bytes, .call = bytes, .priority = priority}, function);
}

void FrameWriter::wait_in_lane(const Envelope& envelope, OutgoingMessage& message) {
  const FrameHeader& header = envelope.header;
  message.keep();
  QueuedMessage queued{header, std::string(envelope.function), envelope.deadline,
                       std::move(message)};
  Lane& lane =
      lane_for(queued, envelope.is_streamed ? header.call : envelope.queue, envelope.is_streamed);
  lane.push_back(std::move(queued));
  if (is_request(header)) waiting_requests_.try_emplace(header.call, &lane, std::prev(lane.end()));
}

FrameWriter::Lane& FrameWriter::lane_for(const QueuedMessage& queued, QueueId queue,
                                         bool is_streamed) {
  const Traffic traffic = is_request(queued.header) ? Traffic::kRequests
                          : is_streamed             ? Traffic::kItems
                          : queued.message.content_bytes() > kMaxContentBytes
                              ? Traffic::kLongAnswers
                              : Traffic::kShortAnswers;
  const auto [lane, is_new] = lanes_.try_emplace(
      {queued.header.priority, traffic, queue, queue == kOwnQueue ? queued.function : ""});
  const std::int64_t rank = -std::int64_t{queued.header.priority};
  if (is_new) order_.emplace(Place{rank, clocks_[rank]}, lane);
  return lane->second;
}

// The lanes that this leaves empty go when their turn comes.
void FrameWriter::regroup(const std::function<QueueId(std::string_view)>& queue_of) {
  if (waiting_requests_.empty()) return;
  Lane all;
  for (auto& [key, lane] : lanes_) {
    if (std::get<Traffic>(key) == Traffic::kRequests) all.splice(all.end(), lane);
  }
  all.sort(
      [](const QueuedMessage& a, const QueuedMessage& b) { return a.header.call < b.header.call; });
  while (!all.empty()) {
    QueuedMessage& queued = all.front();
    Lane& lane = lane_for(queued, queue_of(queued.function));
    if (!lane.empty()) abort_transfer(queued);
    waiting_requests_.at(queued.header.call).first = &lane;
    lane.splice(lane.end(), all, all.begin());
  }
  write_out(Backlog::kPaused);
}

bool FrameWriter::withdraw(CallId call) {
  if (waiting_requests_.empty()) return false;
  const auto found = waiting_requests_.extract(call);
  if (!found) return false;
  const auto [lane, queued] = found.mapped();
  abort_transfer(*queued);
  lane->erase(queued);
  write_out(Backlog::kPaused);
  return true;
}

void FrameWriter::finish(TimePoint now) {
  if (end_ == End::kOpen) end_ = End::kFinishing;
  flush(now);
}

void FrameWriter::finish_now(std::string_view reason) {
  send_now(FrameKind::kGoodbye, 0, reason.substr(0, kMaxReasonBytes));
  end_ = End::kFinished;
}

void FrameWriter::flush(TimePoint now) {
  if (sink_ == nullptr) return;
  const std::uint64_t stop = outbox_.written() + kBytesPerFlush;
  while (end_ != End::kFinished) {
    while (has_room() && emit_next(now)) {
    }
    if (end_ == End::kFinishing && !has_waiting()) return finish_now({});
    if (!outbox_.flush(*sink_)) return sink_->on_flushed(Backlog::kBlocked);
    if (!has_waiting() || !has_room()) break;
    if (outbox_.written() >= stop) return sink_->on_flushed(Backlog::kPaused);
  }
  write_out(Backlog::kNone);
}

void FrameWriter::write_out(Backlog otherwise) {
  if (sink_ == nullptr) return;
  const bool is_written = outbox_.unwritten() == 0 || outbox_.flush(*sink_);
  sink_->on_flushed(is_written ? otherwise : Backlog::kBlocked);
}

// Gives the first lane that can go one frame, and its new place.
bool FrameWriter::emit_next(TimePoint now) {
  const auto first = std::ranges::find_if(order_, [this](const auto& entry) {
    const Lane& lane = entry.second->second;
    return !slots_.all() || lane.empty() || lane.front().transfer ||
           lane.front().message.content_bytes() <= kMaxContentBytes;
  });
  if (first == order_.end()) return false;
  auto entry = order_.extract(first);
  auto& [rank, had] = entry.key();
  Lane& lane = entry.mapped()->second;
  clocks_[rank] = had = std::max(clocks_[rank], had);

  const std::uint64_t before = outbox_.end();
  if (!lane.empty()) emit_from(lane, now);
  if (outbox_.end() > before) window_.on_sent(outbox_.end(), outbox_.held(), now);
  had += outbox_.end() - before;
  if (!lane.empty()) {
    order_.insert(std::move(entry));
    return true;
  }
  lanes_.erase(entry.mapped());
  const auto next = order_.lower_bound({rank, 0});
  if (next == order_.end() || next->first.first != rank) clocks_.erase(rank);
  return true;
}

void FrameWriter::emit_from(Lane& lane, TimePoint now) {
  QueuedMessage& queued = lane.front();
  const FrameHeader& header = queued.header;
  if (!queued.transfer && queued.message.content_bytes() <= kMaxContentBytes) {
    emit_whole(stamp(header, queued.deadline, now), queued.function, queued.message, nullptr);
  } else {
    if (!queued.transfer) start_transfer(queued, stamp(header, queued.deadline, now));
    emit_piece(*queued.transfer, header.call);
    if (queued.transfer->left > 0) return;
    end_transfer(queued);
    record(header, queued.message);
  }
  if (is_request(header)) waiting_requests_.erase(header.call);
  lane.pop_front();
}

void FrameWriter::emit_whole(FrameHeader header, std::string_view function,
                             OutgoingMessage& message, ByteSink* sink) {
  const std::string_view name = is_request(header) ? function : std::string_view();
  const SchemaTable::Reference schema = schemas_.refer(message.schema);
  describe(header, name, schema.bytes, message);
  header.slot = schema.slot;
  header.ack = reported_ = received_;
  const std::string_view table = message.blocks.empty() ? std::string_view() : table_of(message);
  outbox_.add_copy(std::array{bytes_of(header), name, schema.bytes, table, message.body}, sink);
  for (OutgoingBlock& block : message.blocks) {
    if (!block.placement) outbox_.add(block.bytes, std::move(block.copy), header.call);
  }
  record(header, message);
}

// The schema goes in full: other frames change the table of schemas before this one is whole.
void FrameWriter::start_transfer(QueuedMessage& queued, FrameHeader header) {
  const OutgoingMessage& message = queued.message;
  const Block table = copy_to_block(table_of(message));
  Transfer transfer{0,
                    {{message.schema, message.copy, nullptr},
                     {{table.data.get(), table.size}, table.data, nullptr},
                     {message.body, message.copy, nullptr}},
                    message.content_bytes()};
  std::ranges::copy_if(message.blocks, std::back_inserter(transfer.parts),
                       [](const OutgoingBlock& block) { return !block.placement; });
  while (slots_[transfer.slot]) ++transfer.slot;
  slots_[transfer.slot] = true;

  const std::string_view name = is_request(header) ? queued.function : std::string_view();
  describe(header, name, message.schema, message);
  header.kind = is_request(header)                ? FrameKind::kLongRequest
                : header.kind == FrameKind::kItem ? FrameKind::kLongItem
                                                  : FrameKind::kLongReply;
  header.slot = transfer.slot;
  emit_bare(header, name);
  queued.transfer = std::make_unique<Transfer>(std::move(transfer));
}

void FrameWriter::emit_piece(Transfer& transfer, CallId call) {
  std::uint64_t size = std::min<std::uint64_t>(transfer.left, kMaxContentBytes);
  transfer.left -= size;
  emit_bare({.kind = FrameKind::kPiece, .slot = transfer.slot, .body_bytes = size});
  while (size > 0) {
    OutgoingBlock& part = transfer.parts.front();
    const std::string_view bytes = part.bytes.substr(0, size);
    outbox_.add(bytes, part.copy, call);
    size -= bytes.size();
    part.bytes.remove_prefix(bytes.size());
    if (part.bytes.empty()) transfer.parts.pop_front();
  }
}

void FrameWriter::end_transfer(QueuedMessage& queued) {
  slots_[queued.transfer->slot] = false;
  queued.transfer.reset();
}

void FrameWriter::abort_transfer(QueuedMessage& queued) {
  if (!queued.transfer) return;
  emit_bare({.kind = FrameKind::kAbort, .slot = queued.transfer->slot});
  end_transfer(queued);
}

void FrameWriter::emit_bare(FrameHeader header, std::string_view rest) {
  header.ack = reported_ = received_;
  outbox_.add_copy(std::array{bytes_of(header), rest});
}

std::string_view FrameWriter::table_of(const OutgoingMessage& message) {
  table_.clear();
  for (const OutgoingBlock& block : message.blocks) {
    table_.push_back({block.bytes.size(), block.placement ? block.placement->offset : kNotInArena});
  }
  return {reinterpret_cast<const char*>(table_.data()), table_.size() * sizeof(BlockEntry)};
}

void FrameWriter::record(const FrameHeader& header, const OutgoingMessage& message) {
  for (const OutgoingBlock& block : message.blocks) {
    if (!block.placement) continue;
    block.placement->sent = true;
    placed_bytes_ += block.bytes.size();
  }
  const bool is_item = header.kind == FrameKind::kItem;
  receipts_.push_back({outbox_.end(), header.call, is_request(header),
                       is_item ? item_cost(message_bytes(message)) : 0});
}

}  // namespace oxcart::rpc
