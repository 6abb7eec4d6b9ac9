#include "transport/outbox.h"

#include <algorithm>
#include <array>
#include <utility>

namespace oxcart::rpc {

void Outbox::add_copy(std::string_view bytes) {
  constexpr std::size_t kMaxJoinedBytes = 64 << 10;
  if (bytes.empty()) return;
  if (chunks_.empty() || !chunks_.back().kept.empty() ||
      chunks_.back().copied.size() + bytes.size() > kMaxJoinedBytes) {
    chunks_.emplace_back();
  }
  chunks_.back().copied += bytes;
}

void Outbox::add(std::string_view bytes, std::shared_ptr<char> owner, std::uint64_t lender) {
  if (!bytes.empty()) chunks_.push_back({{}, bytes, std::move(owner), lender});
}

void Outbox::end_loan(std::uint64_t lender) {
  for (Chunk& chunk : chunks_) {
    if (!chunk.kept.empty() && !chunk.owner && chunk.lender == lender) {
      chunk = {std::string(chunk.rest()), {}, nullptr};
    }
  }
}

void Outbox::flush(Stream& stream) {
  // A fast reader could otherwise keep this thread here for a whole transfer.
  constexpr std::size_t kMaxBytes = 8 << 20;
  for (std::size_t total = 0; !chunks_.empty() && (total < kMaxBytes || !stream.is_socket());) {
    std::array<std::string_view, 32> pieces;
    const std::size_t count = std::min(pieces.size(), chunks_.size());
    for (std::size_t i = 0; i < count; ++i) pieces[i] = chunks_[i].rest();
    std::size_t taken = stream.write({pieces.data(), count});
    if (taken == 0) return;
    total += taken;
    while (taken > 0) {
      Chunk& first = chunks_.front();
      const std::size_t part = std::min(taken, first.rest().size());
      first.written += part;
      taken -= part;
      if (first.rest().empty()) chunks_.pop_front();
    }
  }
}

}  // namespace oxcart::rpc
