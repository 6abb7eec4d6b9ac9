#pragma once

#include <pybind11/pybind11.h>

#include <functional>

#include "flatten.h"
#include "oxcart/invocation.h"
#include "tensors.h"

namespace oxcart::python {

namespace py = pybind11;

/// What a handler holds.
struct Served {
  py::object function;
  py::object peer;
  py::object stream;  ///< The CUDA stream that each call starts on, or None.
  FlattenRules rules;
  Arrays arrays;
};

/// Calls `function` with the arguments, and replies with its result.
Handler make_direct_handler(Served function);
/// Calls `function` with a `_core.HandlerRun`, which it finishes when and where it likes.
Handler make_deferred_handler(Served function);
/// For `FunctionOptions::open_mapping`.
std::function<Tree(const Pickled&)> make_mapping_opener(FlattenRules rules);

}  // namespace oxcart::python
