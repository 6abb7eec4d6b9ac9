#include "protocol/names.h"

#include <fmt/format.h>
#include <fnmatch.h>

#include <algorithm>
#include <stdexcept>

#include "protocol/frame.h"

namespace oxcart::rpc {
namespace {

bool is_control(unsigned char c) { return c < ' ' || c == 0x7f; }

void check_name(std::string_view what, std::string_view name) {
  if (name.empty() || name.size() > kMaxNameBytes) {
    throw std::invalid_argument(
        fmt::format("a {}'s name takes 1 to {} bytes, not {}", what, kMaxNameBytes, name.size()));
  }
  if (std::ranges::any_of(name, is_control)) {
    throw std::invalid_argument(
        fmt::format("the {} name '{}' has a control character", what, printable(name)));
  }
}

}  // namespace

void check_function_name(std::string_view name) { check_name("function", name); }

void check_peer_name(std::string_view name) {
  check_name("peer", name);
  if (is_glob(name)) {
    throw std::invalid_argument(
        fmt::format("the peer name '{}' has one of * ? [, which are reserved for globs", name));
  }
}

bool is_glob(std::string_view pattern) {
  return pattern.find_first_of("*?[") != std::string_view::npos;
}

void check_pattern(std::string_view pattern) { check_name("peer", pattern); }

bool matches(const std::string& pattern, const std::string& name) {
  return is_glob(pattern) ? fnmatch(pattern.c_str(), name.c_str(), FNM_NOESCAPE) == 0
                          : pattern == name;
}

std::string printable(std::string_view text) {
  std::string out;
  for (const char c : text) {
    if (is_control(c)) {
      out += fmt::format("\\x{:02x}", static_cast<int>(c));
    } else {
      out += c;
    }
  }
  return out;
}

}  // namespace oxcart::rpc
