#pragma once

#include <memory>

#include "oxcart/batching/batcher.h"
#include "oxcart/invocation.h"

namespace oxcart {

/// Adds each call's one argument to `batcher`, and replies None once it is in.
Handler make_collector(std::shared_ptr<Batcher> batcher, JoinMode mode);

}  // namespace oxcart
