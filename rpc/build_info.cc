#include "oxcart/rpc/build_info.h"

#include <dlfcn.h>
#include <fmt/format.h>
#include <uv.h>

namespace oxcart::rpc {

std::string libuv_path() {
  // The address of a string inside the library, since a function's may be that of a local stub.
  Dl_info info{};
  return dladdr(uv_version_string(), &info) != 0 ? info.dli_fname : "";
}

int fmt_version() { return FMT_VERSION; }

}  // namespace oxcart::rpc
