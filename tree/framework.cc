#include "oxcart/tree/detail/framework.h"

#include <atomic>

#include "oxcart/base/cores.h"

namespace oxcart {
namespace {

constinit std::atomic<Framework*> installed_framework = nullptr;

}  // namespace

Framework& Framework::current() {
  if (Framework* const installed = installed_framework.load(std::memory_order_acquire)) {
    return *installed;
  }
  static Framework& none = *new Framework;
  return none;
}

void Framework::install(Framework& framework) {
  installed_framework.store(&framework, std::memory_order_release);
}

std::int64_t Framework::thread_count() { return usable_cores(); }

}  // namespace oxcart
