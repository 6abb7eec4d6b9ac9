#include "oxcart/rpc/build_info.h"

#include <dlfcn.h>
#include <openssl/crypto.h>
#include <uv.h>

#include "protocol/handshake.h"

namespace oxcart::rpc {

std::string libuv_path() {
  // The address of a string inside the library, since a function's may be that of a local stub.
  Dl_info info{};
  return dladdr(uv_version_string(), &info) != 0 ? info.dli_fname : "";
}

std::string libuv_version() { return uv_version_string(); }

std::string openssl_version() { return OpenSSL_version(OPENSSL_VERSION_STRING); }

int protocol_version() { return kProtocolVersion; }

}  // namespace oxcart::rpc
