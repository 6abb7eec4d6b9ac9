#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "protocol/frame.h"

namespace oxcart::rpc {

/// Where the bytes of a stream go.
class ByteSink {
 public:
  /// Why the stream has bytes that are not written.
  enum class Backlog : std::uint8_t {
    kNone,     ///< It has none, or they wait for an acknowledgement.
    kBlocked,  ///< The sink took no more. Flush when it has room.
    kPaused,   ///< It has had its turn. Flush soon.
  };

  virtual ~ByteSink() = default;
  /// Returns how many bytes were taken. It never throws: a failure is reported as a cut, later.
  virtual std::size_t write(std::span<const std::string_view> pieces) = 0;
  /// Whether a small frame may wait to share a write. If so, the sink will ask for a flush.
  virtual bool defer() = 0;
  virtual void on_flushed(Backlog backlog) = 0;
};

/// The end of one direction's byte stream: what is not written yet and, if the stream can be
/// resumed, what is not acknowledged. Positions count from the start of the stream.
class Outbox {
 public:
  explicit Outbox(bool resumable) : resumable_(resumable) {}

  bool is_resumable() const { return resumable_; }
  std::uint64_t end() const { return end_; }
  std::uint64_t written() const { return written_; }
  std::uint64_t acknowledged() const { return acknowledged_; }
  std::uint64_t unwritten() const { return end_ - written_; }
  std::uint64_t held() const { return end_ - (resumable_ ? acknowledged_ : written_); }

  /// Adds a copy of `pieces`. If nothing need be kept, what `sink` takes at once is not copied.
  void add_copy(std::span<const std::string_view> pieces, ByteSink* sink = nullptr);
  /// `bytes` lie in `owner` or, without one, belong to the caller of the call `borrowed_from`.
  void add(std::string_view bytes, std::shared_ptr<char> owner, CallId borrowed_from);
  /// Copies what was borrowed from that call's caller, so that it may return.
  void copy_borrowed(CallId call);

  /// Changes bytes that one `add_copy` added, and that are not written yet.
  void overwrite(std::uint64_t position, std::string_view bytes);

  /// Returns false if `sink` did not take everything.
  bool flush(ByteSink& sink);

  // Both throw `ProtocolError` for a position that cannot be.
  void acknowledge(std::uint64_t position);
  /// Goes on from `position`, which is as far as the other end has read.
  void rewind(std::uint64_t position);

 private:
  struct Chunk {
    std::string_view bytes() const { return kept.empty() ? copied : kept; }
    std::uint64_t end() const { return start + bytes().size(); }

    std::uint64_t start = 0;
    std::string copied{};  // Used when `kept` is empty. Small pieces are joined here.
    std::string_view kept{};
    std::shared_ptr<char> owner{};
    CallId borrowed_from = 0;
  };

  void drop_until(std::uint64_t position);

  const bool resumable_;
  std::deque<Chunk> chunks_;
  std::uint64_t acknowledged_ = 0;
  std::uint64_t written_ = 0;
  std::uint64_t end_ = 0;
};

}  // namespace oxcart::rpc
