#pragma once

#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/python_variable.h>

#include "oxcart/tree/torch_bridge.h"
#include "package.h"
#include "tensors.h"
#include "values.h"

// For the bindings that still use libtorch.

namespace oxcart::python {

inline const at::Tensor& unpack(py::handle tensor) {
  if (!is_tensor(tensor)) throw py::type_error("expected a tensor, not " + type_name_of(tensor));
  return THPVariable_Unpack(tensor.ptr());
}

inline py::object wrap(const at::TensorBase& tensor) { return checked(THPVariable_Wrap(tensor)); }

}  // namespace oxcart::python
