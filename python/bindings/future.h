#pragma once

#include <pybind11/pybind11.h>

#include "oxcart/future.h"

namespace oxcart::python {

namespace py = pybind11;

/// Who calls what.
struct Target {
  py::object peer;  ///< The caller, which is kept open.
  py::str to;
  py::str function;
};

/// An `oxcart.Future`.
py::object wrap_future(Future future, Target target);

}  // namespace oxcart::python
