#include "net/address.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <sys/un.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstddef>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "os/fd.h"
#include "protocol/names.h"

namespace oxcart::rpc {
namespace {

constexpr std::size_t kMaxPathBytes = sizeof(sockaddr_un::sun_path) - 1;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

bool strip(std::string_view& text, std::string_view prefix) {
  if (!text.starts_with(prefix)) return false;
  text.remove_prefix(prefix.size());
  return true;
}

}  // namespace

Address Address::parse(std::string_view text) {
  const auto bad = [text](std::string_view why) {
    return std::invalid_argument(fmt::format(
        "bad address '{}': {}. Use host:port, [v6]:port, tcp://host:port or unix://path",
        printable(text), why));
  };
  std::string_view rest = trimmed(text);
  if (printable(rest) != rest) throw bad("it has a control character");
  Address address;
  if (strip(rest, "unix://")) {
    if (rest.empty()) throw bad("it has no path");
    if (rest.size() > kMaxPathBytes) {
      throw bad(fmt::format("its path is longer than the system's {} bytes", kMaxPathBytes));
    }
    address.path = rest;
    return address;
  }
  strip(rest, "tcp://");
  if (rest.find("://") != std::string_view::npos) throw bad("the scheme is unknown");

  const std::size_t colon = rest.rfind(':');
  if (colon == std::string_view::npos || rest.ends_with(']')) throw bad("the port is missing");
  std::string_view host = rest.substr(0, colon);
  if (host.starts_with('[') && host.ends_with(']')) {
    host = host.substr(1, host.size() - 2);
  } else if (host.find(':') != std::string_view::npos) {
    throw bad("an IPv6 address needs brackets");
  }
  if (host.empty()) throw bad("the host is missing");
  if (host.find_first_of(" /[]") != std::string_view::npos) throw bad("the host is malformed");
  address.host = host;

  const std::string_view port = rest.substr(colon + 1);
  const auto [end, status] = std::from_chars(port.begin(), port.end(), address.port);
  if (status != std::errc() || end != port.end()) throw bad("the port must be 0 to 65535");
  return address;
}

std::string Address::to_string() const {
  if (is_unix()) return "unix://" + path;
  return host.find(':') == std::string::npos ? fmt::format("{}:{}", host, port)
                                             : fmt::format("[{}]:{}", host, port);
}

Endpoint Endpoint::of_path(std::string_view path) {
  Endpoint endpoint;
  auto& address = reinterpret_cast<sockaddr_un&>(endpoint.storage);
  address.sun_family = AF_UNIX;
  endpoint.size = offsetof(sockaddr_un, sun_path) + path.copy(address.sun_path, kMaxPathBytes);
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
  std::array<char, NI_MAXHOST> host{};
  getnameinfo(get(), size, host.data(), host.size(), nullptr, 0, NI_NUMERICHOST);
  // The port is at the same place in both families.
  return {{}, host.data(), ntohs(reinterpret_cast<const sockaddr_in&>(storage).sin_port)};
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
