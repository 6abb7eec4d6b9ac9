#pragma once

#include <optional>
#include <string>

#include "codec/decoder.h"
#include "groups/agreement/messages.h"
#include "oxcart/group.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

/// What a member says of a reduction before any data moves.
struct Proposal {
  std::string key;
  std::optional<ReduceOp> op;  ///< Nothing if a function reduces.
  Tree outline;
  TimePoint deadline;  ///< For all members to have proposed.
};

// These two throw `EncodeError`.
wire::Packet encode_outline(const Tree& outline);
Tree decode_outline(const wire::Packet& packet, const DecodeRules& rules);

}  // namespace oxcart
