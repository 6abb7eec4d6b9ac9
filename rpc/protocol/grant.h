#pragma once

#include <algorithm>
#include <cstdint>

namespace oxcart::rpc {

/// A caller's part of a server's `Budget`, for one function.
class Grant {
 public:
  /// For calls that no budget applies to.
  Grant() = default;
  /// Calls may hold `ungranted` bytes without asking.
  explicit Grant(std::uint64_t ungranted) : ungranted_(ungranted) {}

  bool covers(std::uint64_t bytes) const { return bytes <= ungranted_ + granted_; }
  /// The server has said that it has no room.
  bool is_refused() const { return ask_ == Ask::kRefused; }
  /// The server should be about to answer an ask.
  bool is_pending() const { return ask_ == Ask::kPending; }
  bool has_asked() const { return ask_ != Ask::kNone; }
  bool is_recalled() const { return is_recalled_; }

  /// Returns whether an ask is to be sent: there is none yet, or only another.
  bool ask(std::uint64_t bytes, std::int32_t priority) {
    if (has_asked() && bytes == asked_ && priority == priority_) return false;
    if (!has_asked()) ask_ = Ask::kPending;
    asked_ = bytes;
    priority_ = priority;
    return true;
  }
  void stop_expecting() {
    if (is_pending()) ask_ = Ask::kOverdue;
  }

  /// With `has_waiter`, the bytes are not released before `end_promise`, so that a recall cannot
  /// take them from under a thread that has yet to wake.
  void on_granted(std::uint64_t bytes, bool has_waiter) {
    granted_ += bytes;
    promised_ = has_waiter ? bytes : 0;
    ask_ = Ask::kNone;
    is_recalled_ = false;
  }
  void end_promise() { promised_ = 0; }
  void on_recalled() {
    is_recalled_ = true;
    if (has_asked()) ask_ = Ask::kRefused;
  }

  /// Gives up what calls that hold `used` bytes do not need, and returns how much that is.
  std::uint64_t release(std::uint64_t used) {
    const std::uint64_t needed = std::max(used + promised_, ungranted_) - ungranted_;
    const std::uint64_t surplus = granted_ - std::min(granted_, needed);
    granted_ -= surplus;
    return surplus;
  }

 private:
  enum class Ask : std::uint8_t { kNone, kPending, kOverdue, kRefused };

  std::uint64_t ungranted_ = std::uint64_t{1} << 62;
  std::uint64_t granted_ = 0;
  std::uint64_t promised_ = 0;
  std::uint64_t asked_ = 0;
  std::int32_t priority_ = 0;
  Ask ask_ = Ask::kNone;
  bool is_recalled_ = false;
};

}  // namespace oxcart::rpc
