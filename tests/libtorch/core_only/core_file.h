#pragma once

#include <string_view>

#include "oxcart/oxcart.h"

namespace oxcart::test {

/// Defines "sizes", which gives the sizes of an array.
void define_from_core_file(Peer& peer);
/// It has the shape (2, 3).
Gift gift_from_core_file(Peer& peer, std::string_view to);

}  // namespace oxcart::test
