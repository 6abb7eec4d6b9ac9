#pragma once

#include <c10/core/DeviceType.h>

#include <memory>

#include "oxcart/tree/detail/accelerator.h"

namespace oxcart {

/// On the streams, events and allocators of `type`, which is another than CUDA only in tests.
std::unique_ptr<Accelerator> make_torch_accelerator(c10::DeviceType type);

}  // namespace oxcart
