#pragma once

#include <netdb.h>
#include <sys/socket.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace oxcart::rpc {

/// An address as users write it: `host:port`, `[v6]:port`, `tcp://…` or `unix://path`.
struct Address {
  /// Throws `std::invalid_argument`.
  static Address parse(std::string_view text);

  bool is_unix() const { return !path.empty(); }
  std::string to_string() const;

  std::string path;
  std::string host;
  std::uint16_t port = 0;
};

/// An address as the kernel takes it.
struct Endpoint {
  /// A path that starts with NUL is in the abstract namespace.
  static Endpoint of_path(std::string_view path);
  static Endpoint of_socket(int fd);
  static std::vector<Endpoint> of_list(const addrinfo* list);

  int family() const { return storage.ss_family; }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }
  bool is_loopback() const;
  /// For an IP endpoint.
  Address to_address() const;

  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
};

/// The IP endpoints of `address`. It may block on DNS unless `numeric_only`, in which case a host
/// name gives none. Throws `std::invalid_argument` for a name that does not resolve.
std::vector<Endpoint> resolve(const Address& address, bool numeric_only);

}  // namespace oxcart::rpc
