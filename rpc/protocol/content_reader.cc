#include "protocol/content_reader.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "os/memory.h"

namespace oxcart::rpc {
namespace {

[[noreturn]] void throw_past_limit(std::uint64_t bytes, std::uint64_t left) {
  throw ProtocolError(
      fmt::format("a frame announces a part of {} bytes, with {} left of its limit", bytes, left));
}

}  // namespace

void ContentReader::start(const FrameHeader& header, std::uint64_t allowance,
                          std::uint64_t stream_allowance, BlockRecycler* blocks) {
  if (header.block_count > kMaxBlocks) {
    throw ProtocolError(fmt::format("a message announces {} blocks", header.block_count));
  }
  blocks_ = blocks;
  announced_ = 0;
  allowance_ = allowance;
  stream_allowance_ = stream_allowance;
  const std::uint64_t table_bytes = std::uint64_t{header.block_count} * sizeof(BlockEntry);
  charge(header.schema_bytes, true);
  charge(table_bytes, true);
  charge(header.body_bytes, true);
  const std::size_t size =
      header.name_bytes + header.schema_bytes + table_bytes + header.body_bytes;
  frame_.header = header;
  frame_.placed_bytes = 0;
  frame_.message.storage = allocate_bytes(size);
  room_ = {frame_.message.storage.get(), size};

  const char* cursor = room_.data();
  const auto next = [&cursor](std::size_t count) {
    return std::string_view(std::exchange(cursor, cursor + count), count);
  };
  frame_.name = next(header.name_bytes);
  frame_.schema = next(header.schema_bytes);
  entries_left_ = table_ = RecordReader(next(table_bytes));
  frame_.message.body = next(header.body_bytes);
  has_table_ = false;
}

void ContentReader::advance(std::size_t count) {
  room_ = room_.subspan(count);
  while (room_.empty() && entries_left_.left() > 0) {
    if (!std::exchange(has_table_, true)) check_table();
    const auto entry = entries_left_.take<BlockEntry>();
    Block& block = frame_.message.blocks.emplace_back();
    if (entry.arena_offset != kNotInArena) continue;
    block = blocks_ != nullptr ? blocks_->allocate(entry.size) : allocate_block(entry.size);
    room_ = {block.data.get(), block.size};
  }
}

void ContentReader::check_table() {
  for (RecordReader entries = table_; entries.left() > 0;) {
    const auto entry = entries.take<BlockEntry>();
    charge(entry.size, entry.arena_offset == kNotInArena);
  }
}

Frame&& ContentReader::finish(const Adopt& adopt) {
  for (Block& block : frame_.message.blocks) {
    const auto entry = table_.take<BlockEntry>();
    if (entry.arena_offset == kNotInArena) continue;
    if (!adopt) throw ProtocolError("a block is said to be in an arena, but the link has none");
    block = adopt(entry);
    frame_.placed_bytes += entry.size;
  }
  return std::move(frame_);
}

inline void ContentReader::charge(std::uint64_t bytes, bool streamed) {
  const std::uint64_t left = streamed ? std::min(allowance_, stream_allowance_) : allowance_;
  if (bytes > left) throw_past_limit(bytes, left);
  announced_ += bytes;
  allowance_ -= bytes;
  if (streamed) stream_allowance_ -= bytes;
}

}  // namespace oxcart::rpc
