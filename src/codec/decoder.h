#pragma once

#include <cstdint>

#include "oxcart/detail/tree_future.h"
#include "oxcart/rpc/message.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

enum class SmallArrays : std::uint8_t {
  kCopied,
  kBorrowed,  ///< They point into the message's body, which must outlive them.
};

/// Large arrays share the message's blocks. Throws `EncodeError`, whatever the bytes are.
Tree decode(const rpc::Message& message, const DecodeRules& rules,
            SmallArrays small = SmallArrays::kCopied);

/// Likewise, and checks that the root holds a call's arguments.
Tree decode_arguments(const rpc::Message& message, const DecodeRules& rules, SmallArrays small);

}  // namespace oxcart
