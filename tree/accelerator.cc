#include "oxcart/tree/detail/accelerator.h"

#include <atomic>
#include <stdexcept>

namespace oxcart {
namespace {

std::atomic<Accelerator*> installed_accelerator = nullptr;

}  // namespace

Accelerator& Accelerator::get() {
  if (Accelerator* const accelerator = installed_accelerator.load()) return *accelerator;
  throw std::invalid_argument(
      "a GPU is reached through libtorch: link oxcart::oxcart, not oxcart::core alone");
}

Accelerator* Accelerator::install(Accelerator* accelerator) {
  return installed_accelerator.exchange(accelerator);
}

void finish_queued_work(ArrayDevice device) {
  if (!device.is_cpu()) Accelerator::get().record(device)->wait();
}

}  // namespace oxcart
