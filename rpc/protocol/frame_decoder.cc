#include "protocol/frame_decoder.h"

#include <fmt/format.h>

#include <utility>

#include "os/memory.h"

namespace oxcart::rpc {

FrameDecoder::FrameDecoder(std::uint64_t max_message_bytes, Adopt adopt)
    : max_message_bytes_(max_message_bytes), adopt_(std::move(adopt)) {
  expect_header();
}

std::optional<Frame> FrameDecoder::advance(std::size_t count) {
  room_ = room_.subspan(count);
  while (room_.empty()) {
    if (stage_ == Stage::kHeader) {
      expect_front();
    } else if (stage_ == Stage::kFront) {
      split_front();
    } else if (!entries_.empty()) {
      expect_block();
    } else {
      expect_header();
      return std::exchange(frame_, {});
    }
  }
  return std::nullopt;
}

void FrameDecoder::expect_header() {
  stage_ = Stage::kHeader;
  room_ = {reinterpret_cast<char*>(&frame_.header), sizeof frame_.header};
}

void FrameDecoder::expect_front() {
  const FrameHeader& header = frame_.header;
  if (header.kind < FrameKind::kRequest || header.kind > FrameKind::kGoodbye) {
    throw ProtocolError(fmt::format("unknown frame kind {}", static_cast<int>(header.kind)));
  }
  const bool has_payload = header.kind == FrameKind::kRequest || header.kind == FrameKind::kReply;
  allowance_ = has_payload ? max_message_bytes_ : kMaxErrorBytes;
  charge(header.schema_bytes);
  charge(header.body_bytes);
  const std::uint64_t table_bytes = std::uint64_t{header.block_count} * sizeof(BlockEntry);
  charge(table_bytes);

  const std::size_t size =
      header.name_bytes + header.schema_bytes + table_bytes + header.body_bytes;
  frame_.message.storage = std::make_unique_for_overwrite<char[]>(size);
  stage_ = Stage::kFront;
  room_ = {frame_.message.storage.get(), size};
}

void FrameDecoder::split_front() {
  const char* cursor = frame_.message.storage.get();
  const auto next = [&cursor](std::size_t size) {
    return std::string_view(std::exchange(cursor, cursor + size), size);
  };
  frame_.name = next(frame_.header.name_bytes);
  frame_.schema = next(frame_.header.schema_bytes);
  entries_ = next(frame_.header.block_count * sizeof(BlockEntry));
  frame_.message.body = next(frame_.header.body_bytes);
  stage_ = Stage::kBlocks;
}

void FrameDecoder::expect_block() {
  const auto entry = take<BlockEntry>(entries_);
  charge(entry.size);
  if (entry.arena_offset != kNotInArena) {
    frame_.message.blocks.push_back(adopt_(entry));
    return;
  }
  const Block& block = frame_.message.blocks.emplace_back(allocate_block(entry.size));
  room_ = {block.data.get(), block.size};
}

void FrameDecoder::charge(std::uint64_t bytes) {
  if (bytes > allowance_) {
    throw ProtocolError(fmt::format(
        "a frame announces a part of {} bytes, with {} left of its limit", bytes, allowance_));
  }
  allowance_ -= bytes;
}

}  // namespace oxcart::rpc
