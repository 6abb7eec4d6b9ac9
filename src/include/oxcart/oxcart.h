#pragma once

// All of the library. docs/cpp.md is its guide.

#include "oxcart/accumulator.h"
#include "oxcart/broker.h"
#include "oxcart/group.h"
#include "oxcart/peer.h"
#include "oxcart/replay.h"
#include "oxcart/trace.h"
#include "oxcart/tree/dlpack.h"

#ifdef OXCART_LIBTORCH
#include "oxcart/batching/chunks.h"
#include "oxcart/batching/padding.h"
#endif
