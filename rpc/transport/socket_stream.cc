#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "transport/byte_stream.h"

namespace oxcart::rpc {
namespace {

bool would_block() { return errno == EAGAIN || errno == EINTR; }

class SocketStream final : public ByteStream {
 public:
  SocketStream(Fd socket, std::string_view transport)
      : socket_(std::move(socket)), transport_(transport) {}

  std::string_view transport() const override { return transport_; }
  int fd() const override { return socket_.get(); }
  bool is_socket() const override { return true; }

  void on_readable() override { readable_ = true; }
  bool has_input() const override { return readable_ || !buffered_.empty(); }
  bool arm() override { return buffered_.empty(); }

  // Small reads share a system call through the buffer. A large one goes straight to its place,
  // and takes along little more than the next header, as what follows is likely to be large too.
  std::size_t read(std::span<char> into) override {
    if (buffered_.empty()) {
      if (into.size() >= kLargeRead) return receive(into, kSpillBytes);
      receive({}, kBufferBytes);
    }
    const std::size_t count = buffered_.copy(into.data(), into.size());
    buffered_.remove_prefix(count);
    return count;
  }

  std::size_t write(std::span<const std::string_view> pieces) override {
    std::array<iovec, 64> vectors;
    std::size_t count = 0;
    for (const std::string_view piece : pieces) {
      if (count == vectors.size()) break;
      if (!piece.empty()) vectors[count++] = {const_cast<char*>(piece.data()), piece.size()};
    }
    msghdr message{};
    message.msg_iov = vectors.data();
    message.msg_iovlen = count;
    const ssize_t sent = sendmsg(fd(), &message, MSG_NOSIGNAL);
    if (sent < 0 && !would_block()) throw StreamEnded(std::generic_category().message(errno));
    return std::max<ssize_t>(sent, 0);
  }

 private:
  static constexpr std::size_t kBufferBytes = 64 << 10;
  static constexpr std::size_t kLargeRead = 32 << 10;
  static constexpr std::size_t kSpillBytes = 512;

  // Fills `into`, and then up to `spill` bytes of the buffer. Returns what `into` got.
  std::size_t receive(std::span<char> into, std::size_t spill) {
    if (!readable_) return 0;
    std::array<iovec, 2> vectors{{{into.data(), into.size()}, {buffer_.get(), spill}}};
    msghdr message{};
    message.msg_iov = vectors.data();
    message.msg_iovlen = vectors.size();
    const ssize_t result =
        into.empty() ? recv(fd(), buffer_.get(), spill, 0) : recvmsg(fd(), &message, 0);
    if (result == 0) throw StreamEnded("the connection was closed");
    if (result < 0 && !would_block()) throw StreamEnded(std::generic_category().message(errno));
    const std::size_t count = std::max<ssize_t>(result, 0);
    readable_ = count == into.size() + spill;
    buffered_ = {buffer_.get(), count - std::min(count, into.size())};
    return count - buffered_.size();
  }

  Fd socket_;
  std::string_view transport_;
  std::unique_ptr<char[]> buffer_ = std::make_unique_for_overwrite<char[]>(kBufferBytes);
  std::string_view buffered_;
  bool readable_ = false;
};

}  // namespace

std::unique_ptr<ByteStream> make_socket_stream(Fd socket, std::string_view transport) {
  return std::make_unique<SocketStream>(std::move(socket), transport);
}

}  // namespace oxcart::rpc
