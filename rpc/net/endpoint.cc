#include "net/endpoint.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <sys/un.h>

#include <array>
#include <cstddef>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "oxcart/base/fd.h"

namespace oxcart::rpc {

static_assert(Address::kMaxPathBytes < sizeof(sockaddr_un::sun_path));

Endpoint Endpoint::of_path(std::string_view path) {
  Endpoint endpoint;
  auto& address = reinterpret_cast<sockaddr_un&>(endpoint.storage);
  address.sun_family = AF_UNIX;
  endpoint.size =
      offsetof(sockaddr_un, sun_path) + path.copy(address.sun_path, Address::kMaxPathBytes);
  return endpoint;
}

Endpoint Endpoint::of_socket(int fd) {
  Endpoint endpoint;
  if (getsockname(fd, reinterpret_cast<sockaddr*>(&endpoint.storage), &endpoint.size) != 0) {
    throw_errno("getsockname");
  }
  return endpoint;
}

std::vector<Endpoint> Endpoint::of_list(const addrinfo* list) {
  std::vector<Endpoint> endpoints;
  for (; list != nullptr; list = list->ai_next) {
    Endpoint& endpoint = endpoints.emplace_back();
    std::memcpy(&endpoint.storage, list->ai_addr, list->ai_addrlen);
    endpoint.size = list->ai_addrlen;
  }
  return endpoints;
}

bool Endpoint::is_loopback() const {
  if (family() == AF_INET) {
    return ntohl(reinterpret_cast<const sockaddr_in&>(storage).sin_addr.s_addr) >> 24 == 127;
  }
  const in6_addr& ip = reinterpret_cast<const sockaddr_in6&>(storage).sin6_addr;
  return IN6_IS_ADDR_LOOPBACK(&ip) || (IN6_IS_ADDR_V4MAPPED(&ip) && ip.s6_addr[12] == 127);
}

Address Endpoint::to_address() const {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(get(), size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  // A listener on both families sees IPv4 peers in IPv6's form, which not all peers can dial.
  constexpr std::string_view kMapped = "::ffff:";
  std::string host = text.data();
  if (host.starts_with(kMapped) && host.find('.') != std::string::npos)
    host.erase(0, kMapped.size());
  // The port is at the same place in both families.
  return {{}, host, ntohs(reinterpret_cast<const sockaddr_in&>(storage).sin_port)};
}

std::vector<Endpoint> resolve(const Address& address, bool numeric_only) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = numeric_only ? AI_NUMERICHOST : 0;
  addrinfo* list = nullptr;
  const int status =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(), &hints, &list);
  if (status != 0 && numeric_only) return {};
  if (status != 0) {
    throw std::invalid_argument(
        fmt::format("cannot resolve '{}': {}", address.host, gai_strerror(status)));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(list, freeaddrinfo);
  return Endpoint::of_list(list);
}

}  // namespace oxcart::rpc
