#include "oxcart/libtorch/install_batching.h"

#include "accelerator.h"
#include "framework.h"

namespace oxcart::detail {

bool install_libtorch_batching() {
  static const bool installed = [] {
    Framework::install(*new LibtorchFramework);
    Accelerator::install(make_torch_accelerator(c10::kCUDA).release());
    return true;
  }();
  return installed;
}

}  // namespace oxcart::detail
