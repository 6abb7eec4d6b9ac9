#pragma once

#include <string_view>

namespace oxcart::rpc {

inline constexpr std::string_view kReservedPrefix = "oxcart/";

/// Whether it is one of Oxcart's own. Calls to those mostly wait for news, so they count as no
/// load, and nothing is held back to share a write with their answers.
constexpr bool is_reserved(std::string_view function) {
  return function.starts_with(kReservedPrefix);
}

// These throw `std::invalid_argument` unless their argument is a name of that kind.

void check_function_name(std::string_view name);
void check_peer_name(std::string_view name);
/// A peer's name, or a glob.
void check_pattern(std::string_view pattern);

}  // namespace oxcart::rpc
