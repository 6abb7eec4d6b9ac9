#include "protocol/frame_decoder.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace oxcart::rpc {

FrameDecoder::FrameDecoder(std::uint64_t max_message_bytes, Adopt adopt)
    : max_message_bytes_(max_message_bytes), adopt_(std::move(adopt)) {}

std::span<char> FrameDecoder::room() {
  if (stage_ == Stage::kContent) return content_.room();
  if (stage_ == Stage::kPiece) {
    return transfer_->room().first(std::min(left_, transfer_->room().size()));
  }
  return std::span(reinterpret_cast<char*>(&header_), sizeof header_).last(left_);
}

std::optional<Frame> FrameDecoder::advance(std::size_t count) {
  position_ += count;
  if (stage_ == Stage::kContent) {
    content_.advance(count);
  } else if (stage_ == Stage::kPiece) {
    transfer_->advance(count);
    left_ -= count;
  } else {
    left_ -= count;
    if (left_ > 0) return std::nullopt;
    start_frame();
  }
  if (stage_ == Stage::kPiece && left_ > 0 && transfer_->done()) {
    throw ProtocolError("a piece runs past the end of its message");
  }
  if (stage_ == Stage::kPiece ? left_ > 0 : !content_.done()) return std::nullopt;
  return finish_frame();
}

void FrameDecoder::start_frame() {
  stage_ = Stage::kContent;
  if (header_.kind == FrameKind::kAck) blocks_->clear();  // So it is kept for a heartbeat at most.
  switch (header_.kind) {
    case FrameKind::kRequest:
    case FrameKind::kReply:
    case FrameKind::kItem:
      content_.start(header_, max_message_bytes_, kMaxContentBytes);
      return;
    case FrameKind::kAbort:
      transfer_of(header_);
      transfers_.erase(header_.slot);
      [[fallthrough]];
    case FrameKind::kError:
    case FrameKind::kCancel:
    case FrameKind::kAck:
    case FrameKind::kGoodbye:
    case FrameKind::kNotice:
    case FrameKind::kFunctions:
    case FrameKind::kAsk:
    case FrameKind::kGrant:
    case FrameKind::kRecall:
    case FrameKind::kRelease:
    case FrameKind::kItemsRead:
      if (header_.block_count != 0) throw ProtocolError("blocks came with a frame that has none");
      content_.start(header_, kMaxContentBytes, kMaxContentBytes);
      return;
    case FrameKind::kLongRequest:
    case FrameKind::kLongReply:
    case FrameKind::kLongItem:
      content_.start({.name_bytes = header_.name_bytes}, 0, 0);
      return;
    case FrameKind::kPiece:
      if (header_.body_bytes > kMaxContentBytes) {
        throw ProtocolError(fmt::format("a piece has {} bytes", header_.body_bytes));
      }
      stage_ = Stage::kPiece;
      transfer_ = &transfer_of(header_);
      left_ = header_.body_bytes;
      return;
  }
  throw ProtocolError(fmt::format("unknown frame kind {}", static_cast<int>(header_.kind)));
}

ContentReader& FrameDecoder::transfer_of(const FrameHeader& header) {
  const auto found = transfers_.find(header.slot);
  if (found == transfers_.end()) {
    throw ProtocolError(fmt::format("no transfer is under way in slot {}", header.slot));
  }
  return found->second;
}

std::optional<Frame> FrameDecoder::finish_frame() {
  std::optional<Frame> frame = stage_ == Stage::kContent ? std::optional(content_.finish(adopt_))
                                                         : std::optional(finish_piece());
  if (!frame->was_long) frame->header = header_;
  frame->end = position_;
  stage_ = Stage::kHeader;
  left_ = sizeof header_;
  return frame;
}

Frame FrameDecoder::finish_piece() {
  if (!transfer_->done()) return {};
  Frame whole = transfer_->finish(adopt_);
  whole.header.ack = header_.ack;
  whole.was_long = true;
  whole.transfer_slot = header_.slot;
  transfers_.erase(header_.slot);
  return whole;
}

void FrameDecoder::open_transfer(const Frame& head, std::uint64_t allowance) {
  const std::uint16_t slot = head.header.slot;
  if (slot >= kTransferSlots || transfers_.contains(slot)) {
    throw ProtocolError(fmt::format("transfer slot {} is not free", slot));
  }
  FrameHeader whole = head.header;
  whole.kind = whole.kind == FrameKind::kLongRequest ? FrameKind::kRequest
               : whole.kind == FrameKind::kLongItem  ? FrameKind::kItem
                                                     : FrameKind::kReply;
  whole.slot = kNoSlot;
  allowance = std::min(allowance, max_message_bytes_);
  ContentReader& transfer = transfers_[slot];
  transfer.start(whole, allowance, allowance, blocks_.get());
  transfer.advance(head.name.copy(transfer.room().data(), head.name.size()));
  if (transfer.done()) throw ProtocolError("a long message is empty");
}

}  // namespace oxcart::rpc
