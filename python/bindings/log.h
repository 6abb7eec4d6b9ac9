#pragma once

#include <pybind11/pybind11.h>

#include "oxcart/rpc/options.h"

namespace oxcart::python {

/// A sink that puts a peer's messages into `queue`, a `_core.LogQueue`.
rpc::LogSink make_log_sink(pybind11::handle queue);

}  // namespace oxcart::python
