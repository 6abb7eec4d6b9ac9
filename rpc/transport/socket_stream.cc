#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>
#include <utility>

#include "transport/stream.h"

namespace oxcart::rpc {
namespace {

bool would_block() { return errno == EAGAIN || errno == EINTR; }

class SocketStream final : public Stream {
 public:
  SocketStream(Fd socket, std::string_view transport)
      : socket_(std::move(socket)), transport_(transport) {}

  std::string_view transport() const override { return transport_; }
  int fd() const override { return socket_.get(); }
  bool is_socket() const override { return true; }

  void on_readable() override { readable_ = true; }
  bool has_input() const override { return readable_ || !buffered_.empty(); }
  bool arm() override { return buffered_.empty(); }

  // Small reads share a system call through the buffer; large ones go straight to their place.
  std::size_t read(std::span<char> into) override {
    if (buffered_.empty()) {
      if (into.size() >= kBufferBytes) return receive(into.first(std::min(into.size(), kMaxRead)));
      buffered_ = {buffer_.get(), receive({buffer_.get(), kBufferBytes})};
    }
    const std::size_t count = buffered_.copy(into.data(), into.size());
    buffered_.remove_prefix(count);
    return count;
  }

  Block adopt(const BlockEntry& /*entry*/) override {
    throw ProtocolError("a block is said to be in shared memory, but the link has none");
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

  Arena* arena() override { return nullptr; }

 private:
  static constexpr std::size_t kBufferBytes = 64 << 10;
  static constexpr std::size_t kMaxRead = 4 << 20;  // One read must not hold up other links.

  std::size_t receive(std::span<char> into) {
    if (!readable_) return 0;
    const ssize_t count = recv(fd(), into.data(), into.size(), 0);
    if (count == 0) throw StreamEnded("the connection was closed");
    if (count < 0 && !would_block()) throw StreamEnded(std::generic_category().message(errno));
    readable_ = std::cmp_equal(count, into.size());
    return std::max<ssize_t>(count, 0);
  }

  Fd socket_;
  std::string_view transport_;
  std::unique_ptr<char[]> buffer_ = std::make_unique_for_overwrite<char[]>(kBufferBytes);
  std::string_view buffered_;
  bool readable_ = false;
};

}  // namespace

std::unique_ptr<Stream> make_socket_stream(Fd socket, std::string_view transport) {
  return std::make_unique<SocketStream>(std::move(socket), transport);
}

}  // namespace oxcart::rpc
