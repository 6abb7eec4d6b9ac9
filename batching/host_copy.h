#pragma once

#include <cstdint>
#include <span>

#include "oxcart/batching/copy_plan.h"

namespace oxcart {

/// `bytes` is the total, which decides the number of threads.
void run_on_host(std::span<const CopyPlan::Copy> copies, std::int64_t bytes);

}  // namespace oxcart
