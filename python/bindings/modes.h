#pragma once

#include <pybind11/pybind11.h>

#include "torch_api.h"

// What torch keeps for each thread. These need the GIL, so a worker calls them once it has taken
// that for its handler, and not through `Framework::before_handler`.

namespace oxcart::python {

namespace py = pybind11;

/// Turns gradients off, has autocast forget its casts, and makes `stream` current unless it is
/// None.
void reset_modes(const TorchApi& torch, py::handle stream);

/// Notes torch's number of threads, for copies that run without the GIL.
void note_thread_count(const TorchApi& torch);
void install_framework();

}  // namespace oxcart::python
