#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "oxcart/definition.h"

namespace oxcart::python {

namespace py = pybind11;

/// `definitions` are those of `oxcart._calls.handlers`, for the Python object of a peer.
std::vector<Definition> read_definitions(const py::object& peer, const py::list& definitions);

}  // namespace oxcart::python
