#include "net/socket.h"

#include <fmt/format.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>

#include "transport/byte_stream.h"

namespace oxcart::rpc {
namespace {

constexpr int kFlags = SOCK_CLOEXEC | SOCK_NONBLOCK;

struct Control {
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> bytes{};
};

void enable(const Fd& socket, int level, int option) {
  const int on = 1;
  setsockopt(socket.get(), level, option, &on, sizeof on);
}

// Accepted sockets inherit the options from their listener.
Fd open_socket(int family) {
  Fd fd(socket(family, SOCK_STREAM | kFlags, 0), "socket");
  if (family == AF_UNIX) return fd;
  enable(fd, IPPROTO_TCP, TCP_NODELAY);
  // Nothing overtakes the bytes that wait in the kernel, so few should.
  const int most_unsent = 2 * kMaxContentBytes;
  setsockopt(fd.get(), IPPROTO_TCP, TCP_NOTSENT_LOWAT, &most_unsent, sizeof most_unsent);
  return fd;
}

[[noreturn]] void throw_hung_up(int code) {
  throw StreamEnded("handshake: " + std::generic_category().message(code));
}

void remove_if_stale(const Endpoint& endpoint) {
  const char* path = reinterpret_cast<const sockaddr_un&>(endpoint.storage).sun_path;
  struct stat status{};
  if (lstat(path, &status) != 0 || !S_ISSOCK(status.st_mode)) return;
  const Fd probe = open_socket(AF_UNIX);
  if (connect(probe.get(), endpoint.get(), endpoint.size) != 0 && errno == ECONNREFUSED) {
    unlink(path);
  }
}

}  // namespace

Fd listen_on(const Endpoint& endpoint, std::string_view name) {
  const std::string action = fmt::format("cannot listen on {}", name);
  Fd fd = open_socket(endpoint.family());
  if (endpoint.family() == AF_UNIX) {
    remove_if_stale(endpoint);
  } else {
    enable(fd, SOL_SOCKET, SO_REUSEADDR);
  }
  if (bind(fd.get(), endpoint.get(), endpoint.size) != 0 || listen(fd.get(), SOMAXCONN) != 0) {
    throw_errno(action);
  }
  return fd;
}

Fd accept_from(const Fd& listener) {
  const int fd = accept4(listener.get(), nullptr, nullptr, kFlags);
  if (fd < 0 && (errno == EAGAIN || errno == ECONNABORTED)) return {};
  return {fd, "accept"};
}

Fd start_connect(const Endpoint& endpoint) {
  Fd fd = open_socket(endpoint.family());
  if (connect(fd.get(), endpoint.get(), endpoint.size) != 0 && errno != EINPROGRESS) {
    throw_errno("connect");
  }
  return fd;
}

void finish_connect(const Fd& socket) {
  int error = 0;
  socklen_t size = sizeof error;
  getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  if (error != 0) throw std::system_error(error, std::generic_category(), "connect");

  // With no listener on a local port, the kernel may pick that very port to dial from. The socket
  // then meets itself, and keeps the listener from ever binding.
  const Endpoint own = Endpoint::of_socket(socket.get());
  Endpoint other;
  if (own.family() != AF_UNIX &&
      getpeername(socket.get(), reinterpret_cast<sockaddr*>(&other.storage), &other.size) == 0 &&
      std::memcmp(own.get(), other.get(), own.size) == 0) {
    const linger at_once{.l_onoff = 1, .l_linger = 0};  // TIME_WAIT would hold the port too.
    setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
    throw std::system_error(ECONNREFUSED, std::generic_category(), "connect");
  }
}

Endpoint other_end(const Fd& socket) {
  Endpoint other;
  if (getpeername(socket.get(), reinterpret_cast<sockaddr*>(&other.storage), &other.size) != 0) {
    throw_hung_up(errno);
  }
  return other;
}

std::string describe_other_end(const Fd& socket) {
  try {
    const Endpoint other = other_end(socket);
    return other.family() == AF_UNIX ? fmt::format("process {}", credentials_of(socket).pid)
                                     : other.to_address().to_string();
  } catch (const StreamEnded&) {
    return "a caller that has gone";
  }
}

ucred credentials_of(const Fd& socket) {
  ucred credentials{.pid = 0, .uid = static_cast<uid_t>(-1), .gid = 0};
  socklen_t size = sizeof credentials;
  getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &credentials, &size);
  return credentials;
}

void send_record(const Fd& socket, std::string_view bytes, const Fd* attachment) {
  while (!bytes.empty()) {
    iovec vector{const_cast<char*>(bytes.data()), bytes.size()};
    msghdr message{};
    message.msg_iov = &vector;
    message.msg_iovlen = 1;
    Control control;
    if (attachment != nullptr) {
      message.msg_control = control.bytes.data();
      message.msg_controllen = control.bytes.size();
      cmsghdr* header = CMSG_FIRSTHDR(&message);
      header->cmsg_level = SOL_SOCKET;
      header->cmsg_type = SCM_RIGHTS;
      header->cmsg_len = CMSG_LEN(sizeof(int));
      const int fd = std::exchange(attachment, nullptr)->get();
      std::memcpy(CMSG_DATA(header), &fd, sizeof fd);
    }
    const ssize_t sent = sendmsg(socket.get(), &message, MSG_NOSIGNAL);
    if (sent < 0) throw_hung_up(errno);
    bytes.remove_prefix(sent);
  }
}

std::size_t receive_some(const Fd& socket, std::span<char> into, Fd& attachment) {
  iovec vector{into.data(), into.size()};
  Control control;
  msghdr message{};
  message.msg_iov = &vector;
  message.msg_iovlen = 1;
  message.msg_control = control.bytes.data();
  message.msg_controllen = CMSG_LEN(sizeof(int));  // The kernel closes all but the first.
  const ssize_t count = recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC);
  if (count < 0 && errno == EAGAIN) return 0;
  if (count <= 0) throw_hung_up(count == 0 ? ECONNRESET : errno);
  if (const cmsghdr* header = CMSG_FIRSTHDR(&message);
      header != nullptr && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
    int fd = -1;
    std::memcpy(&fd, CMSG_DATA(header), sizeof fd);
    attachment = Fd(fd, "handshake");
  }
  return count;
}

Endpoint local_endpoint(std::uint64_t instance) {
  return Endpoint::of_path(fmt::format("{}oxcart-{:016x}", '\0', instance));
}

}  // namespace oxcart::rpc
