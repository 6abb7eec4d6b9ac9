#include "oxcart/batching/kernel_launcher.h"

namespace oxcart {

const KernelLauncher* built_kernel_launcher() { return nullptr; }

}  // namespace oxcart
