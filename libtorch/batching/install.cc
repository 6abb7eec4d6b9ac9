#include "oxcart/libtorch/install_batching.h"

#include "framework.h"

namespace oxcart::detail {

bool install_libtorch_batching() {
  static const bool installed = [] {
    Framework::install(*new LibtorchFramework);
    return true;
  }();
  return installed;
}

}  // namespace oxcart::detail
