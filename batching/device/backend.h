#pragma once

#include "oxcart/tree/device.h"

#include <span>

#include "oxcart/batching/copy_plan.h"

namespace oxcart {

/// Queues the copies on the device's current stream. The build takes it from one of backends/.
void run_on_device(std::span<const CopyPlan::Copy> copies, Device device);

/// The same through torch's operators, one for each copy. It works on the CPU too.
void run_with_operators(std::span<const CopyPlan::Copy> copies, Device device);

}  // namespace oxcart
