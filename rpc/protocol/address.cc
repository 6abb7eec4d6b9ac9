#include "protocol/address.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <stdexcept>

#include "protocol/names.h"

namespace oxcart::rpc {
namespace {

constexpr std::size_t kMaxHostBytes = 255;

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
  if (host.size() > kMaxHostBytes || host.find_first_of(" /[]") != std::string_view::npos) {
    throw bad("the host is malformed");
  }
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

Address Address::parse_advertised(std::string_view text, const Address& bound) {
  const std::string given(trimmed(text));
  const auto colons = std::ranges::count(given, ':');
  const bool has_scheme = given.find("://") != std::string::npos;
  const bool bare_v6 = !has_scheme && colons > 1 && !given.starts_with('[');
  const bool lacks_port = given.ends_with(']') || colons == (has_scheme ? 1 : 0);
  Address address = parse(bare_v6                                       ? "[" + given + "]:0"
                          : lacks_port && !given.starts_with("unix://") ? given + ":0"
                                                                        : given);
  if (address.is_unix() || address.port != 0) return address;
  if (bound.is_unix()) {
    throw std::invalid_argument(fmt::format("advertise '{}' needs a port", printable(given)));
  }
  address.port = bound.port;
  return address;
}

bool Address::is_host_local() const {
  return is_unix() || host == "localhost" || host == "::1" || host.starts_with("127.");
}

}  // namespace oxcart::rpc
