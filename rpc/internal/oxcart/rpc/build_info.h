#pragma once

#include <string>

namespace oxcart::rpc {

/// The file whose libuv is in use. libtorch exports a libuv too, which must not be the one.
std::string libuv_path();

// Of the libraries in use.
std::string libuv_version();
std::string openssl_version();

/// The newest version of the wire format that this library speaks.
int protocol_version();

}  // namespace oxcart::rpc
