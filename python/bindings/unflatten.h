#pragma once

#include <pybind11/pybind11.h>

#include <span>

#include "oxcart/tree/tree.h"
#include "tensors.h"

namespace oxcart::python {

namespace py = pybind11;

struct Arguments {
  py::tuple args;
  py::object kwargs;  ///< A dict, or null.
};

// Both throw `EncodeError`, which names the path of what is at fault.
py::object unflatten(const Tree& tree, Arrays arrays = Arrays::kTensors);
Arguments unflatten_arguments(const Tree& tree, Arrays arrays);
/// Undoes a `flatten` that kept its leaves, and gave these `containers`.
py::object unflatten(const Structure& structure, std::span<const py::object> containers,
                     const py::list& leaves);

}  // namespace oxcart::python
