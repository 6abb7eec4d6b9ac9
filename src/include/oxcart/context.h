#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace oxcart {

/// Whom a run of a handler is for. A handler gets it by having it as its first parameter.
struct Context {
  std::vector<std::string> callers;         ///< One for each call.
  std::vector<std::int64_t> rows_per_call;  ///< Filler rows follow these.
};

}  // namespace oxcart
