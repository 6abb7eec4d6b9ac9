#include "net/ownership.h"

#include <fmt/format.h>
#include <glob.h>
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <memory>
#include <optional>
#include <span>
#include <sstream>
#include <string>

#include "net/endpoint.h"
#include "net/socket.h"
#include "transport/byte_stream.h"

namespace oxcart::rpc {
namespace {

// One end of a TCP connection, in network order. An IPv4 address has IPv6's form.
struct TcpEnd {
  explicit TcpEnd(const Endpoint& endpoint)
      : port(reinterpret_cast<const sockaddr_in&>(endpoint.storage).sin_port) {
    if (endpoint.family() == AF_INET) {
      ip[3] = reinterpret_cast<const sockaddr_in&>(endpoint.storage).sin_addr.s_addr;
    } else {
      std::memcpy(ip.data(), &reinterpret_cast<const sockaddr_in6&>(endpoint.storage).sin6_addr,
                  sizeof ip);
    }
  }

  /// As /proc prints it, with the last `words` of the address.
  std::string text(std::size_t words) const {
    std::string digits;
    for (const std::uint32_t word : std::span(ip).last(words)) {
      digits += fmt::format("{:08X}", word);
    }
    return fmt::format("{}:{:04X}", digits, ntohs(port));
  }

  std::array<std::uint32_t, 4> ip{0, 0, htonl(0xffff), 0};
  std::uint16_t port;
};

struct TcpSocket {
  uid_t user = 0;
  std::uint64_t inode = 0;  // 0 once its process has closed it, when the user reads as root.
};

std::optional<TcpSocket> ask_sock_diag(const TcpEnd& local, const TcpEnd& remote) {
  const int fd = socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, NETLINK_SOCK_DIAG);
  if (fd < 0) return std::nullopt;
  const Fd kernel(fd, "socket");
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } request{};
  request.header.nlmsg_len = sizeof request;
  request.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  request.header.nlmsg_flags = NLM_F_REQUEST;
  // Without IPv6, the kernel knows no mapped addresses.
  const bool is_v4 = local.ip[0] == 0 && local.ip[1] == 0 && local.ip[2] == htonl(0xffff);
  const std::size_t words = is_v4 ? 1 : 4;
  request.body.sdiag_family = is_v4 ? AF_INET : AF_INET6;
  request.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = request.body.id;
  id.idiag_sport = local.port;
  id.idiag_dport = remote.port;
  std::ranges::copy(std::span(local.ip).last(words), id.idiag_src);
  std::ranges::copy(std::span(remote.ip).last(words), id.idiag_dst);
  std::ranges::fill(id.idiag_cookie, INET_DIAG_NOCOOKIE);

  struct {
    nlmsghdr header;
    inet_diag_msg body;
  } reply{};
  // With no such connection, the kernel describes the port's listener, which has no remote port.
  if (send(fd, &request, sizeof request, 0) < 0 ||
      recv(fd, &reply, sizeof reply, 0) != sizeof reply ||
      reply.header.nlmsg_type != SOCK_DIAG_BY_FAMILY || reply.body.id.idiag_dport != remote.port) {
    return std::nullopt;
  }
  return TcpSocket{reply.body.idiag_uid, reply.body.idiag_inode};
}

// It lists every socket, so it is slow. But sandboxes such as gVisor have no sock_diag.
std::optional<TcpSocket> search_proc(const TcpEnd& local, const TcpEnd& remote) {
  for (const auto& [path, words] : {std::pair{"/proc/net/tcp", 1}, {"/proc/net/tcp6", 4}}) {
    std::ifstream table(path);
    if (!table && (errno == EMFILE || errno == ENFILE)) throw_errno(path);
    if (words == 1 && local.ip[2] != htonl(0xffff)) continue;
    const std::string ends = fmt::format(" {} {} ", local.text(words), remote.text(words));
    for (std::string line; std::getline(table, line);) {
      const std::size_t place = line.find(ends);
      if (place == std::string::npos) continue;
      std::istringstream fields(line.substr(place + ends.size()));
      std::string unused;
      TcpSocket found;
      // State, queues, timer and retransmits; then the user, a timeout and the inode.
      fields >> unused >> unused >> unused >> unused >> found.user >> unused >> found.inode;
      return found;
    }
  }
  return std::nullopt;
}

// A user namespace shows all the users that it does not map as one, which is usually "nobody".
bool stands_for_many(uid_t user) {
  static const uid_t unmapped = [] {
    uid_t id = 0;
    return std::ifstream("/proc/sys/kernel/overflowuid") >> id ? id : 65534;
  }();
  if (user != unmapped) return false;
  std::ifstream map("/proc/self/uid_map");
  if (!map && errno != ENOENT) throw_errno("/proc/self/uid_map");
  if (!map) return false;  // The kernel has no user namespaces.
  std::uint64_t mapped = 0;
  for (std::uint64_t inside = 0, outside = 0, count = 0; map >> inside >> outside >> count;) {
    mapped += count;
  }
  return mapped < static_cast<uid_t>(-1);
}

// The kernel shows a process's descriptors only to its own user.
bool is_in_sight(const TcpSocket& socket) {
  glob_t paths{};
  glob("/proc/[0-9]*/fd/*", GLOB_NOSORT, nullptr, &paths);
  const std::unique_ptr<glob_t, void (*)(glob_t*)> owner(&paths, globfree);
  const std::string name = fmt::format("socket:[{}]", socket.inode);
  return std::ranges::any_of(std::span(paths.gl_pathv, paths.gl_pathc), [&name](const char* path) {
    std::error_code error;
    return std::filesystem::read_symlink(path, error) == name;
  });
}

// `is_ours` settles it where the user's number cannot.
template <typename Proof>
Owner owner_named(uid_t user, const Proof& is_ours) {
  if (user != geteuid()) return Owner::kOtherUser;
  return !stands_for_many(user) || is_ours() ? Owner::kThisUser : Owner::kUnknown;
}

}  // namespace

Owner owner_of_other_end(const Fd& socket) {
  const Endpoint own_endpoint = Endpoint::of_socket(socket.get());
  if (own_endpoint.family() == AF_UNIX) {
    const ucred other = credentials_of(socket);
    return owner_named(other.uid, [&other] { return other.pid > 0 && kill(other.pid, 0) == 0; });
  }

  const Endpoint other_endpoint = other_end(socket);
  const TcpEnd own(own_endpoint);
  const TcpEnd other(other_endpoint);
  const bool is_on_this_host = other_endpoint.is_loopback() || other.ip == own.ip;
  std::optional<TcpSocket> found = ask_sock_diag(other, own);
  if (!found && is_on_this_host) found = search_proc(other, own);
  if (!found) {
    other_end(socket);  // It throws if a reset is why.
    return is_on_this_host ? Owner::kUnknown : Owner::kOtherHost;
  }
  if (found->inode == 0) throw StreamEnded("handshake: the connection was closed");
  return owner_named(found->user, [&found] { return is_in_sight(*found); });
}

}  // namespace oxcart::rpc
