#pragma once

#include "oxcart/libtorch/install_batching.h"

namespace oxcart::detail {

/// Gives the core libtorch's arithmetic, for groups. Only the first call does anything.
bool install_libtorch_peer();

// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] static const bool kHasLibtorchPeer = install_libtorch_peer();

}  // namespace oxcart::detail
