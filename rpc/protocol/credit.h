#pragma once

#include <algorithm>
#include <cstdint>

#include "oxcart/rpc/options.h"
#include "protocol/frame.h"

namespace oxcart::rpc {

/// What counts against `max_message_bytes`.
inline std::uint64_t message_bytes(const Payload& payload) {
  return payload.size() + payload.blocks.size() * sizeof(BlockEntry);
}

inline std::uint64_t message_bytes(const Message& message) {
  std::uint64_t total = message.schema->size() + message.body.size();
  for (const Block& block : message.blocks) total += sizeof(BlockEntry) + block.size;
  return total;
}

inline std::uint64_t message_bytes(const OutgoingMessage& message) {
  std::uint64_t total = message.schema.size() + message.body.size();
  for (const OutgoingBlock& block : message.blocks)
    total += sizeof(BlockEntry) + block.bytes.size();
  return total;
}

/// A streaming call may send an item while those that are unread cost less than this.
inline constexpr std::uint32_t kItemWindow = 1 << 20;
/// The window holds at most 128 items, and two of any size.
inline std::uint32_t item_cost(std::uint64_t bytes) {
  return std::min<std::uint64_t>(bytes + kItemWindow / 128, kItemWindow / 2);
}

/// The most calls that may hold credit in one direction of a link, whatever their functions.
inline constexpr std::size_t kMaxCallsInFlight = 1 << 20;

/// What a caller's calls to one function may hold with no grant from the server's `Budget`.
inline constexpr std::uint64_t kMaxUngrantedBytes = 64 << 10;
inline std::uint64_t ungranted_bytes(const Limits& agreed) {
  return std::min(kMaxUngrantedBytes, agreed.max_queued_bytes / 4);
}

/// The bytes that unanswered calls to one function hold. The answer returns a call's credit, so
/// credits need no frames of their own.
class Credit {
 public:
  /// Charged on top of each call's bytes, so that empty calls are bounded too.
  static constexpr std::uint64_t kCallOverhead = 1024;

  /// A call that is larger than the whole window goes alone.
  bool allows(std::uint64_t bytes, std::uint64_t window) const {
    return held_ == 0 || held_ + bytes + kCallOverhead <= window;
  }
  /// The largest message that `allows`, given that there is one.
  std::uint64_t room(std::uint64_t window) const {
    return held_ == 0 ? ~std::uint64_t{0} : window - held_ - kCallOverhead;
  }
  void take(std::uint64_t bytes) { held_ += bytes + kCallOverhead; }
  void give_back(std::uint64_t bytes) { held_ -= bytes + kCallOverhead; }
  std::uint64_t held() const { return held_; }
  /// What it would hold with one more call.
  std::uint64_t held_with(std::uint64_t bytes) const { return held_ + bytes + kCallOverhead; }
  bool unused() const { return held_ == 0; }

 private:
  std::uint64_t held_ = 0;
};

}  // namespace oxcart::rpc
