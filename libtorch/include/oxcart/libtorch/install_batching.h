#pragma once

namespace oxcart::detail {

/// Gives the core libtorch's modes and GPUs. Only the first call does anything.
bool install_libtorch_batching();

// Every file that uses the adapter makes this call before its own globals are built, so no linker
// can drop it. An inline variable would not do: shared libraries that each hold a copy of the core
// would share the variable, and only the first copy would be set up.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization)
[[maybe_unused]] static const bool kHasLibtorchBatching = install_libtorch_batching();

}  // namespace oxcart::detail
