#include <fmt/format.h>
#include <pybind11/pybind11.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

#include "bindings.h"
#include "gil.h"
#include "options.h"
#include "oxcart/gift.h"
#include "oxcart/untyped.h"
#include "tensors.h"

namespace oxcart::python {
namespace {

// The memory of a tensor from `allocate`. The tensor's storage owns it through `buffer`, from which
// `give` takes it.
struct AllocatedMemory {
  std::weak_ptr<Buffer> buffer;
  std::string to;
};

std::string given_message(const AllocatedMemory& memory) {
  return fmt::format("this tensor has been given to '{}'; allocate another", memory.to);
}

py::tuple allocate(Peer& peer, const std::string& to, py::handle shape, py::handle dtype,
                   bool waits) {
  const Shape sizes = read_shape(shape);
  const DType type = to_dtype(dtype);
  Array array =
      without_gil([&] { return Untyped::allocate(peer, to, sizes, type, waits, check_signals); });
  const auto buffer = std::make_shared<Buffer>(std::move(array.buffer));
  array.buffer = Buffer::adopt(buffer->data(), buffer->size(), buffer);
  return py::make_tuple(to_tensor(array), AllocatedMemory{buffer, to});
}

// `memory` is null for a tensor that did not come from `allocate`.
Gift give_memory(const AllocatedMemory* memory, py::handle tensor, bool is_view, bool has_aliases) {
  const std::shared_ptr<Buffer> buffer = memory != nullptr ? memory->buffer.lock() : nullptr;
  if (!buffer) return detail::make_gift({}, is_view, has_aliases);  // It throws.
  if (!*buffer) throw std::invalid_argument(given_message(*memory));
  const Array array = Array::in(ArrayKind::kTensor, to_dtype(tensor.attr("dtype")),
                                read_shape(tensor.attr("shape")), *buffer);
  Gift gift = detail::make_gift(array, is_view, has_aliases);
  *buffer = {};
  return gift;
}

}  // namespace

void bind_gifts(py::module_& module) {
  const py::custom_type_setup not_constructible(
      [](PyHeapTypeObject* type) { type->ht_type.tp_flags |= Py_TPFLAGS_DISALLOW_INSTANTIATION; });
  py::class_<Gift>(module, "Gift", "What `give` returns. It arrives as a tensor.",
                   not_constructible)
      .attr("__module__") = "oxcart";
  py::class_<AllocatedMemory>(module, "AllocatedMemory", not_constructible)
      .def("given_message", &given_message);
  module.def("allocate", &allocate);
  module.def("give", &give_memory);
}

}  // namespace oxcart::python
