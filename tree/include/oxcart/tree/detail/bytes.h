#pragma once

#include <string>
#include <string_view>

#include "oxcart/base/bytes.h"
#include "oxcart/tree/errors.h"

namespace oxcart {

[[noreturn]] inline void throw_malformed(std::string_view why) {
  throw EncodeError("malformed tree: " + std::string(why));
}

/// Reads the tree encoding, which docs/wire-format.md specifies. It throws `EncodeError`.
using ByteReader = BasicByteReader<throw_malformed>;

}  // namespace oxcart
