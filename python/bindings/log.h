#pragma once

#include <pybind11/pybind11.h>

#include "oxcart/rpc/options.h"

namespace oxcart::python {

/// A sink that puts a peer's messages into `book`, a `_core.LogQueue`.
rpc::LogSink make_log_sink(pybind11::handle book);

}  // namespace oxcart::python
