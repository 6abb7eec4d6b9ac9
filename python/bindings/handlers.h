#pragma once

#include <memory>

#include "handler_run.h"
#include "run_queue.h"

namespace oxcart::python {

/// Calls `function` with the arguments, and replies with its result or streams its items.
Handler make_direct_handler(Served function);
/// Calls `function` with a `_core.HandlerRun`, which it finishes when and where it likes. It is
/// called on the loop that `queue` leads to, or on the worker if that is null.
Handler make_deferred_handler(Served function, std::shared_ptr<RunQueue> queue);

}  // namespace oxcart::python
