#pragma once

#include <pybind11/pybind11.h>

#include "oxcart/batching/tree.h"

namespace oxcart::python {

namespace py = pybind11;

struct Arguments {
  py::tuple args;
  py::object kwargs;  ///< A dict, or null.
};

// Both throw `EncodeError`, which names the path of what is at fault.
py::object unflatten(const Tree& tree);
Arguments unflatten_arguments(const Tree& tree);
/// Undoes a `flatten` that kept its leaves.
py::object unflatten(const Structure& structure, const py::list& leaves);

}  // namespace oxcart::python
