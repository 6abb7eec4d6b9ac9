#include "protocol/outbox.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

namespace oxcart::rpc {

void Outbox::add_copy(std::span<const std::string_view> pieces, ByteSink* sink) {
  constexpr std::size_t kMaxJoinedBytes = 64 << 10;
  std::size_t size = 0;
  for (const std::string_view piece : pieces) size += piece.size();
  std::size_t taken = sink != nullptr && !resumable_ && chunks_.empty() ? sink->write(pieces) : 0;
  written_ += taken;
  end_ += taken;
  size -= taken;
  if (size == 0) return;

  if (chunks_.empty() || !chunks_.back().kept.empty() ||
      chunks_.back().copied.size() + size > kMaxJoinedBytes) {
    chunks_.push_back({.start = end_});
  }
  std::string& copied = chunks_.back().copied;
  copied.reserve(copied.size() + size);
  for (const std::string_view piece : pieces) {
    const std::size_t skipped = std::min(taken, piece.size());
    taken -= skipped;
    copied += piece.substr(skipped);
  }
  end_ += size;
}

void Outbox::add(std::string_view bytes, std::shared_ptr<char> owner, CallId borrowed_from) {
  if (bytes.empty()) return;
  chunks_.push_back(
      {.start = end_, .kept = bytes, .owner = std::move(owner), .borrowed_from = borrowed_from});
  end_ += bytes.size();
}

void Outbox::copy_borrowed(CallId call) {
  for (Chunk& chunk : chunks_) {
    if (!chunk.kept.empty() && !chunk.owner && chunk.borrowed_from == call) {
      chunk = {.start = chunk.start, .copied = std::string(chunk.kept)};
    }
  }
}

void Outbox::overwrite(std::uint64_t position, std::string_view bytes) {
  Chunk& chunk = *std::ranges::upper_bound(chunks_, position, {}, &Chunk::end);
  chunk.copied.replace(position - chunk.start, bytes.size(), bytes);
}

bool Outbox::flush(ByteSink& sink) {
  while (written_ < end_) {
    std::array<std::string_view, 32> pieces;
    std::size_t count = 0;
    auto chunk = std::ranges::upper_bound(chunks_, written_, {}, &Chunk::end);
    pieces[count++] = chunk->bytes().substr(written_ - chunk->start);
    while (++chunk != chunks_.end() && count < pieces.size()) pieces[count++] = chunk->bytes();
    const std::size_t taken = sink.write({pieces.data(), count});
    if (taken == 0) return false;
    written_ += taken;
    if (!resumable_) drop_until(written_);
  }
  return true;
}

// After a rewind, frames come again whose acknowledgements are behind it.
void Outbox::acknowledge(std::uint64_t position) {
  if (position > written_) {
    throw ProtocolError(
        fmt::format("it acknowledges {} bytes, of the {} that were sent", position, written_));
  }
  acknowledged_ = std::max(acknowledged_, position);
  drop_until(acknowledged_);
}

void Outbox::rewind(std::uint64_t position) {
  if (position < acknowledged_ || position > written_) {
    throw ProtocolError(fmt::format("it resumes from byte {}, which is outside {} to {}", position,
                                    acknowledged_, written_));
  }
  written_ = position;
  acknowledge(position);
}

void Outbox::drop_until(std::uint64_t position) {
  while (!chunks_.empty() && chunks_.front().end() <= position) chunks_.pop_front();
}

}  // namespace oxcart::rpc
