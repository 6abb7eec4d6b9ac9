#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "oxcart/rpc/node.h"
#include "poller.h"
#include "protocol/frame_decoder.h"
#include "protocol/session.h"
#include "transport/outbox.h"
#include "transport/stream.h"

namespace oxcart::rpc {

class Link;

/// Frames over one stream. The poller's current thread reads; any thread writes.
class Connection final : public Poller::Source, public FrameSink {
 public:
  Connection(std::shared_ptr<Link> link, std::unique_ptr<Stream> stream, const Limits& limits);

  int fd() const override { return stream_->fd(); }
  bool is_socket() const override { return stream_->is_socket(); }
  void on_readable() override { stream_->on_readable(); }
  bool pump() override;
  bool arm() override { return stream_->arm(); }

  /// Never throws: a failure ends the connection at the next `pump`.
  void send(const FrameHeader& header, std::string_view name, Parcel& parcel,
            bool more_soon) override;
  /// See `Outbox::end_loan`.
  void end_loan(CallId call);
  bool has_unsent() const { return has_unsent_.load(); }
  /// Drops what is unsent, and makes both ends' readers see the end. The first reason sticks.
  void shut_down(std::string_view reason);

  std::string_view transport() const { return stream_->transport(); }
  Arena* arena() const { return stream_->arena(); }
  Traffic traffic() const;

 private:
  void read_frames();
  // These need `write_mutex_`.
  void write_frame(const FrameHeader& header, std::string_view name, Parcel& parcel, bool defer);
  void flush();
  void note_write();
  void fail(std::string_view reason);

  const std::shared_ptr<Link> link_;
  Poller& poller_;
  const std::unique_ptr<Stream> stream_;
  FrameDecoder decoder_;

  std::mutex write_mutex_;
  Outbox outbox_;
  std::vector<BlockEntry> block_table_;
  TimePoint last_write_;
  bool awaits_room_ = false;
  std::string failure_;

  std::atomic<bool> has_unsent_{false};
  std::atomic<bool> failed_{false};
  std::atomic<std::uint64_t> bytes_sent_{0};
  std::atomic<std::uint64_t> bytes_received_{0};
};

}  // namespace oxcart::rpc
