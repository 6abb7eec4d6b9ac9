#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <utility>

#include "transport/byte_stream.h"
#include "transport/held_blocks.h"
#include "transport/ring.h"

namespace oxcart::rpc {
namespace {

class ShmStream final : public ByteStream {
 public:
  ShmStream(Fd socket, std::shared_ptr<Segment> outbound, std::shared_ptr<Segment> inbound)
      : socket_(std::move(socket)),
        inbound_(std::move(inbound)),
        outbound_(std::move(outbound)),
        reader_(*inbound_),
        held_(std::make_shared<HeldBlocks>(inbound_)),
        writer_(*outbound_),
        arena_(std::make_shared<Arena>(outbound_)) {}
  ShmStream(const ShmStream&) = delete;
  ShmStream& operator=(const ShmStream&) = delete;
  ~ShmStream() override {
    held_->end_link();
    inbound_->close_fd();
    outbound_->close_fd();
  }

  std::string_view transport() const override { return "shm"; }
  int fd() const override { return socket_.get(); }
  bool is_socket() const override { return false; }

  void on_readable() override {
    std::array<char, 64> wake_ups;
    const ssize_t count = recv(fd(), wake_ups.data(), wake_ups.size(), 0);
    if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) ended_ = true;
  }

  bool has_input() const override { return reader_.has_input() || ended_; }
  bool arm() override { return reader_.arm(); }
  void disarm() override { reader_.disarm(); }

  std::size_t read(std::span<char> into) override {
    const std::size_t count = reader_.read(into);
    if (count == 0 && ended_) throw StreamEnded("the connection was closed");
    if (reader_.report_room()) wake_other_end();
    return count;
  }

  std::optional<std::uint64_t> read_by_other_end() const override {
    return ended_ ? writer_.taken() : std::nullopt;
  }

  Adopt adopter() override {
    return [held = held_](const BlockEntry& entry) { return held->adopt(entry); };
  }

  std::size_t write(std::span<const std::string_view> pieces) override {
    const std::size_t count = writer_.write(pieces);
    if (count > 0 && writer_.take_wake_request()) wake_other_end();
    return count;
  }

  Arena* arena() override { return arena_.get(); }

 private:
  // It can fail only if wake-ups are already waiting or the other end has gone.
  void wake_other_end() const { send(fd(), "", 1, MSG_NOSIGNAL); }

  Fd socket_;
  std::shared_ptr<Segment> inbound_;
  std::shared_ptr<Segment> outbound_;
  RingReader reader_;
  std::shared_ptr<HeldBlocks> held_;
  bool ended_ = false;
  RingWriter writer_;
  std::shared_ptr<Arena> arena_;
};

}  // namespace

std::unique_ptr<ByteStream> make_shm_stream(Fd socket, std::shared_ptr<Segment> outbound,
                                            std::shared_ptr<Segment> inbound) {
  return std::make_unique<ShmStream>(std::move(socket), std::move(outbound), std::move(inbound));
}

std::unique_ptr<ByteStream> make_self_stream(std::uint64_t arena_bytes) {
  // A datagram socket that is connected to its own, automatically chosen, address.
  Fd wake_ups(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0), "socket");
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  auto* const generic = reinterpret_cast<sockaddr*>(&address);
  socklen_t size = sizeof address;
  if (bind(wake_ups.get(), generic, sizeof address.sun_family) != 0 ||
      getsockname(wake_ups.get(), generic, &size) != 0 ||
      connect(wake_ups.get(), generic, size) != 0) {
    throw_errno("cannot connect a socket to itself");
  }
  const std::shared_ptr<Segment> segment = Segment::create(arena_bytes);
  return make_shm_stream(std::move(wake_ups), segment, segment);
}

}  // namespace oxcart::rpc
