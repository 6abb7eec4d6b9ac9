#pragma once

#include <pybind11/pybind11.h>

#include "oxcart/detail/tree_future.h"

namespace oxcart::python {

namespace py = pybind11;

/// Who calls what.
struct Target {
  py::object peer;  ///< The caller, which is kept open.
  py::str to;
  py::str function;
};

/// An `oxcart.Future`.
py::object wrap_future(TreeFuture future, Target target);

}  // namespace oxcart::python
