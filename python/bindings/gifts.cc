#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/Dtype.h>

#include <string>

#include "bindings.h"
#include "gil.h"
#include "options.h"
#include "oxcart/gift.h"
#include "oxcart/tree/torch_bridge.h"
#include "oxcart/untyped.h"
#include "torch_scaffold.h"

namespace oxcart::python {
namespace {

// `dtype` is a torch.dtype.
py::object allocate(Peer& peer, const std::string& to, py::handle shape, py::handle dtype,
                    bool waits) {
  const Shape sizes = read_shape(shape);
  const c10::ScalarType scalar = reinterpret_cast<THPDtype*>(dtype.ptr())->scalar_type;
  return wrap(tensor_of(without_gil(
      [&] { return Untyped::allocate(peer, to, sizes, dtype_of(scalar), waits, check_signals); })));
}

}  // namespace

void bind_gifts(py::module_& module) {
  const py::custom_type_setup only_from_give(
      [](PyHeapTypeObject* type) { type->ht_type.tp_flags |= Py_TPFLAGS_DISALLOW_INSTANTIATION; });
  py::class_<Gift>(module, "Gift", "What `give` returns. It arrives as a tensor.", only_from_give)
      .attr("__module__") = "oxcart";
  module.def("allocate", &allocate);
  module.def("give", [](py::handle tensor) { return give(unpack(tensor)); });
}

}  // namespace oxcart::python
