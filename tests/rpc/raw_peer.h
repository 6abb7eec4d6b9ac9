#pragma once

#include <sys/socket.h>

#include <memory>
#include <optional>
#include <stdexcept>
#include <string>

#include "net/socket.h"
#include "protocol/frame_decoder.h"
#include "protocol/handshake.h"
#include "support.h"
#include "transport/byte_stream.h"

namespace oxcart::rpc {

inline Endpoint endpoint_of(const std::string& text) {
  const Address address = Address::parse(text);
  return address.is_unix() ? Endpoint::of_path(address.path) : resolve(address, true).at(0);
}

inline Fd dial(const Endpoint& endpoint) {
  Fd socket = start_connect(endpoint);
  is_ready(socket.get(), POLLOUT, kLongTimeout);
  finish_connect(socket);
  return socket;
}

/// A peer named "raw" with no node behind it, so that it can misbehave or vanish.
class RawPeer {
 public:
  /// Returns when a `TestNode` at `address` has the link up.
  RawPeer(const std::string& address, bool shared_memory, Limits limits = {}) {
    // Instance 0 leads.
    const Hello own{"raw", 0, shared_memory ? kFeatureSharedMemory : 0, limits};
    Handshake handshake(Handshake::Role::kDialler, own, false);
    Fd socket = dial(endpoint_of(address));
    Fd attachment;
    read_record(socket, handshake, attachment);
    if (shared_memory) {
      socket = dial(local_endpoint(handshake.theirs().instance));
      handshake = Handshake(Handshake::Role::kDialler, own, false);
      read_record(socket, handshake, attachment);
      outbound = Segment::create(0);
    }
    send_record(socket, handshake.greet());
    handshake.offer(1);
    send_record(socket, handshake.accept({}, shared_memory), outbound ? &outbound->fd() : nullptr);
    read_record(socket, handshake, attachment);
    if (shared_memory) inbound = Segment::map(attachment, limits.max_shared_bytes);
    stream_ = shared_memory ? make_shm_stream(std::move(socket), outbound, inbound)
                            : make_socket_stream(std::move(socket), "raw");
    send(std::string(bytes_of(FrameHeader{.kind = FrameKind::kRequest, .name_bytes = 4})) + "echo");
    EXPECT_EQ(receive().value().header.kind, FrameKind::kReply);
  }

  void send(std::string_view bytes) { ASSERT_EQ(stream_->write({&bytes, 1}), bytes.size()); }
  /// Has the other end look at the ring.
  void wake() { ::send(stream_->fd(), "", 1, MSG_NOSIGNAL); }

  /// Skips heartbeats, notices and the parts of long messages. Nothing at the end of the stream.
  std::optional<Frame> receive() {
    try {
      for (;;) {
        Frame frame = next_frame();
        const FrameKind kind = frame.header.kind;
        if (kind == FrameKind::kLongRequest || kind == FrameKind::kLongReply) {
          decoder_.open_transfer(frame, ~0ULL);
        } else if (kind != FrameKind::kAck && kind != FrameKind::kNotice &&
                   kind != FrameKind::kPiece) {
          return frame;
        }
      }
    } catch (const StreamEnded&) {
      return std::nullopt;
    }
  }

  void vanish() { stream_.reset(); }

  std::string transcript;  ///< All that it has read.
  std::shared_ptr<Segment> outbound;
  std::shared_ptr<Segment> inbound;

 private:
  static void read_record(const Fd& socket, Handshake& handshake, Fd& attachment) {
    while (handshake.step() == Handshake::Step::kRead) {
      if (!is_ready(socket.get(), POLLIN, kLongTimeout)) throw std::runtime_error("no record came");
      std::string bytes(handshake.wanted(), '\0');
      bytes.resize(receive_some(socket, bytes, attachment));
      handshake.feed(bytes);
    }
  }

  Frame next_frame() {
    std::optional<Frame> frame;
    const bool came = eventually([&] {
      stream_->on_readable();
      const std::span<char> room = decoder_.room();
      const std::size_t count = stream_->read(room);
      transcript.append(room.data(), count);
      return (frame = decoder_.advance(count)).has_value();
    });
    if (!came) throw std::runtime_error("no frame came");
    return std::move(*frame);
  }

  std::unique_ptr<ByteStream> stream_;
  FrameDecoder decoder_{64 << 20, nullptr};
};

}  // namespace oxcart::rpc
