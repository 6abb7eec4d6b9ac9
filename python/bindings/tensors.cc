#include "tensors.h"

#include <fmt/format.h>
#include <torch/csrc/autograd/python_variable.h>

#include <optional>
#include <utility>

#include "gil.h"
#include "oxcart/tree/torch_bridge.h"
#include "package.h"
#include "values.h"

namespace oxcart::python {
namespace {

// Jagged and quantized tensors have no complete C++ API.
std::optional<Leaf> open_in_python(py::handle tensor) {
  const py::object opened = call(package().open_tensor, tensor);
  if (opened.is_none()) return std::nullopt;
  const py::tuple fields = opened;
  Composite composite;
  composite.kind = static_cast<CompositeKind>(fields[0].cast<int>());
  for (const py::handle size : fields[1]) composite.sizes.push_back(size.cast<std::int64_t>());
  for (const py::handle part : fields[2]) {
    composite.parts.push_back(array_of(THPVariable_Unpack(part.ptr())));
  }
  return composite;
}

}  // namespace

bool is_tensor(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPVariableClass)) != 0;
}

bool add_tensor(TreeBuilder& out, py::handle tensor) {
  const at::Tensor& unpacked = THPVariable_Unpack(tensor.ptr());
  if (unpacked.is_quantized() || unpacked.unsafeGetTensorImpl()->is_python_dispatch()) {
    std::optional<Leaf> leaf = open_in_python(tensor);
    if (leaf) out.leaf(std::move(*leaf));
    return leaf.has_value();
  }
  if (unpacked.is_meta()) throw EncodeError("a tensor on the meta device has no data");
  if (unpacked.is_nested() || unpacked.layout() != c10::kStrided) {
    out.leaf(composite_of(unpacked));
  } else {
    out.leaf(array_of(unpacked));
  }
  return true;
}

const at::Tensor& unpack(py::handle tensor) {
  if (!is_tensor(tensor)) throw py::type_error("expected a tensor, not " + type_name_of(tensor));
  return THPVariable_Unpack(tensor.ptr());
}

py::object wrap(const at::TensorBase& tensor) { return checked(THPVariable_Wrap(tensor)); }

py::object to_tensor(const Array& array) { return wrap(tensor_of(array)); }

py::object to_tensor(const Composite& composite) {
  if (composite.kind <= CompositeKind::kNested) return wrap(tensor_of(composite));
  py::list sizes;
  py::list parts;
  for (const std::int64_t size : composite.sizes) sizes.append(size);
  for (const Array& part : composite.parts) parts.append(to_tensor(part));
  return call(package().build_tensor, static_cast<int>(composite.kind), sizes, parts);
}

int fmt_version_beside_torch() { return FMT_VERSION; }

}  // namespace oxcart::python
