#pragma once

#include <string>

namespace oxcart::rpc {

/// The file whose libuv is in use. libtorch exports a libuv too, which must not be the one.
std::string libuv_path();

/// The `FMT_VERSION` that this library was compiled with.
int fmt_version();

}  // namespace oxcart::rpc
