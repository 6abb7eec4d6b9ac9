#pragma once

#include <string_view>

// Each throws `std::invalid_argument` unless its argument is a name of that kind.

namespace oxcart::rpc {

void check_function_name(std::string_view name);
void check_peer_name(std::string_view name);
/// A peer's name, or a glob.
void check_pattern(std::string_view pattern);

}  // namespace oxcart::rpc
