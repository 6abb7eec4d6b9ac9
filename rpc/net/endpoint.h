#pragma once

#include <netdb.h>
#include <sys/socket.h>

#include <string_view>
#include <vector>

#include "protocol/address.h"

namespace oxcart::rpc {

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
