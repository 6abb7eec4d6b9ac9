#pragma once

#include <atomic>
#include <memory>
#include <string>

#include "link/poller.h"
#include "protocol/frame_decoder.h"
#include "protocol/outbox.h"
#include "transport/byte_stream.h"

namespace oxcart::rpc {

class Link;

/// Carries a link's bytes over one stream. One thread of the poller's pass reads. Whoever holds the
/// link's lock writes.
class Connection final : public Poller::Source, public ByteSink {
 public:
  Connection(std::shared_ptr<Link> link, std::unique_ptr<ByteStream> stream);

  /// Call it before the first `pump`.
  void decode_with(std::shared_ptr<FrameDecoder> decoder) { decoder_ = std::move(decoder); }
  /// Ends it at both ends. It reads nothing more from the next `pump` on.
  void drop();
  /// While it is paused, it reads no further frame. The poller keeps trying, so the pause must be
  /// brief.
  void pause_input(bool is_paused);
  ByteStream& stream() const { return *stream_; }
  bool has_unsent() const { return needs_flush_.load(); }

  int fd() const override { return stream_->fd(); }
  bool is_socket() const override { return stream_->is_socket(); }
  void on_readable() override { stream_->on_readable(); }
  bool has_work() const override;
  bool pump(TimePoint lately) override;
  bool arm() override { return !flush_missed_ && !is_paused_.load() && stream_->arm(); }
  bool try_idle() override;
  void on_activated() override;

  std::size_t write(std::span<const std::string_view> pieces) override;
  bool defer() override;
  void on_flushed(Backlog backlog) override;

 private:
  void read_frames(TimePoint lately);
  void fail(std::string_view reason);

  const std::shared_ptr<Link> link_;
  Poller& poller_;
  const std::unique_ptr<ByteStream> stream_;

  // Only the thread that reads it uses these.
  std::shared_ptr<FrameDecoder> decoder_;
  bool flush_missed_ = false;
  bool was_used_ = true;

  // Only the thread that holds the link's lock changes these.
  TimePoint last_write_;
  bool awaits_room_ = false;
  std::string failure_;  // Written once, before `failed_`.

  std::atomic<bool> needs_flush_{false};
  std::atomic<bool> is_paused_{false};
  std::atomic<bool> is_input_paused_{false};
  std::atomic<bool> failed_{false};
  std::atomic<bool> dropped_{false};
};

}  // namespace oxcart::rpc
