#pragma once

#include <pybind11/pybind11.h>

#include "oxcart/tree/torch_bridge.h"
#include "oxcart/tree/tree.h"

namespace at {
class Tensor;
}

namespace oxcart::python {

namespace py = pybind11;

bool is_tensor(py::handle object);
/// Returns false for a subclass that keeps its data in a way of its own.
bool add_tensor(TreeBuilder& out, py::handle tensor);

/// Throws `TypeError` for what is no tensor.
const at::Tensor& unpack(py::handle tensor);
py::object wrap(const at::TensorBase& tensor);

py::object to_tensor(const Array& array);
py::object to_tensor(const Composite& composite);

/// The `FMT_VERSION` in the file that includes the most of torch, which ships an fmt of its own.
int fmt_version_beside_torch();

}  // namespace oxcart::python
