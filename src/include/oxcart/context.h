#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace oxcart {

/// Whom a run of a handler is for. A handler gets it by having it as its first parameter.
struct Context {
  std::vector<std::string> callers;         ///< One for each call.
  std::vector<std::int64_t> rows_per_call;  ///< Filler rows follow these.
  /// For a function with state: a small number for each real row, which its session or stream
  /// keeps.
  std::vector<std::int64_t> slots{};
};

}  // namespace oxcart
