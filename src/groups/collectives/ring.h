#pragma once

#include <cstdint>
#include <string_view>

#include "oxcart/backend.h"

namespace oxcart {

/// Reduces `flat` in place over the peers' links, round a ring. Each of n members sends and
/// receives 2 (n - 1) / n of its bytes, in pieces, and all end with the same bits.
void reduce_round_ring(Communicator& communicator, std::string_view label, const Array& flat,
                       ReduceOp op, std::int64_t piece_bytes);

}  // namespace oxcart
