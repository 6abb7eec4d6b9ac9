#pragma once

#include <array>
#include <string>
#include <string_view>

namespace oxcart {

/// The names of the values of `CloseReason`.
inline constexpr std::array<std::string_view, 5> kCloseReasons{"full", "max_wait", "idle", "drain",
                                                               "max_cost"};

/// Makes another peer's bytes valid UTF-8. Those that are not become `\xNN`.
std::string as_text(std::string_view bytes);
/// Likewise, as a JSON string.
std::string as_json(std::string_view bytes);

}  // namespace oxcart
