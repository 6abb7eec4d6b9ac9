#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "oxcart/rpc/names.h"

namespace oxcart::rpc {

bool is_glob(std::string_view pattern);
/// `*`, `?` and `[…]` work as in a shell.
bool matches(const std::string& pattern, const std::string& name);

/// Text from elsewhere, made safe for a message: control characters are escaped.
std::string printable(std::string_view text);

/// An idle function's entry is kept for its next call, unless names are being made up as they go.
inline constexpr std::size_t kIdleFunctionsKept = 64;

}  // namespace oxcart::rpc
