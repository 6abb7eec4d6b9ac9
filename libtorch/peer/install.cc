#include "oxcart/libtorch/install_peer.h"

namespace oxcart::detail {

bool install_libtorch_peer() {
  static const bool installed = [] {
    // What only oxcart::oxcart needs is installed here.
    return true;
  }();
  return installed;
}

}  // namespace oxcart::detail
