#pragma once

#include <pybind11/pybind11.h>

#include <functional>

#include "flatten.h"
#include "oxcart/invocation.h"

namespace oxcart::python {

namespace py = pybind11;

/// Calls `function` with the arguments, and replies with its result.
Handler make_direct_handler(py::object function, py::object peer, FlattenRules rules);
/// Calls `function` with a `_core.Run`, which it finishes when and where it likes.
Handler make_deferred_handler(py::object function, py::object peer, FlattenRules rules);
/// For `FunctionOptions::open_mapping`.
std::function<Tree(const Pickled&)> make_mapping_opener(FlattenRules rules);

}  // namespace oxcart::python
