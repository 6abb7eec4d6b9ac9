#include <fmt/format.h>
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <functional>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "bindings.h"
#include "gil.h"
#include "modes.h"
#include "ndarrays.h"
#include "options.h"
#include "oxcart/batching/exact_cast.h"
#include "oxcart/batching/pad_arrays.h"
#include "oxcart/tree/detail/elements.h"
#include "oxcart/tree/errors.h"
#include "tensors.h"
#include "torch_api.h"

// Padding on tensors or on NumPy's arrays, with results of the same kind. The package adds
// gradients. A `form` is `(dims, batch_dim, side)`.

namespace oxcart::python {
namespace {

Raggedness read_form(const py::tuple& form) {
  return {read_shape(form[0]), form[1].cast<std::int64_t>(), read_side(form[2])};
}

py::tuple to_tuple(ShapeView numbers) {
  py::tuple tuple(numbers.size());
  for (std::size_t i = 0; i < numbers.size(); ++i) tuple[i] = numbers[i];
  return tuple;
}

ElementType read_scalar_type(py::handle dtype) {
  if (!py::isinstance<py::dtype>(dtype)) return to_dtype(dtype).scalar;
  return from_numpy(py::reinterpret_borrow<py::dtype>(dtype)).scalar;
}

// Why a copy plan cannot serve `tensor`, as the end of a sentence. Null if it can.
const char* why_unsupported(py::handle tensor) {
  const auto is = [tensor](const char* flag) { return tensor.attr(flag).cast<bool>(); };
  if (is("is_nested")) return "is a nested tensor";
  if (is("is_quantized")) return "is quantized";
  if (is("is_mkldnn")) return "has the mkldnn layout";
  return is("is_cpu") || is("is_cuda") ? nullptr : "is neither on the CPU nor on CUDA";
}

// The caller keeps a NumPy array alive. A sparse tensor of any layout is read as COO.
Leaf read_operand(py::handle operand, const std::string& name) {
  if (!is_tensor(operand)) return view_numpy(operand).array;
  if (std::optional<Array> plain = to_array_if_plain(operand)) return std::move(*plain);
  if (const char* why = why_unsupported(operand)) throw BatchError(name + " " + why);
  if (std::string(py::str(operand.attr("layout"))) != "torch.strided") {
    const py::object coo = call(operand.attr("to_sparse"));
    return Composite{
        .sizes = read_shape(coo.attr("shape")),
        .parts = {to_array(call(coo.attr("_indices"))), to_array(call(coo.attr("_values")))}};
  }
  std::optional<Leaf> leaf = to_leaf(operand);
  if (!leaf) throw BatchError(name + " is of a subclass with its own dispatch");
  return std::move(*leaf);
}

Array read_dense(py::handle operand, const std::string& name) {
  Leaf leaf = read_operand(operand, name);
  if (auto* dense = std::get_if<Array>(&leaf)) return std::move(*dense);
  throw BatchError(name + " is sparse, and only dense data can be unpadded");
}

py::object to_result(const Array& array, bool as_tensor) {
  return as_tensor ? to_tensor(array) : python::to_numpy(array);
}

// It may be beyond any integer, until the allocation refuses it.
double count_elements(const RaggedLayout& layout) {
  return std::accumulate(layout.shape.begin(), layout.shape.end(), 1.0, std::multiplies<double>());
}

// A large copy uses as many threads as torch does now, which is one in a DataLoader's worker.
void prepare_to_copy(const RaggedLayout& layout) {
  constexpr double kManyElements = 1 << 18;
  const TorchApi* const torch = imported_torch();
  if (torch != nullptr && count_elements(layout) >= kManyElements) note_thread_count(*torch);
}

template <typename Copy>
auto run_copy(const RaggedLayout& layout, const Copy& copy) {
  prepare_to_copy(layout);
  return without_gil(copy);
}

std::vector<Leaf> read_items(const py::list& items) {
  std::vector<Leaf> leaves;
  leaves.reserve(items.size());
  for (const py::handle item : items) {
    std::optional<Array> plain = to_array_if_plain(item);
    leaves.push_back(plain ? std::move(*plain)
                           : read_operand(item, fmt::format("item {}", leaves.size())));
  }
  return leaves;
}

// `mask` is None, "ragged" to cover the ragged dims, "fewest", or a number of dims.
std::optional<std::int64_t> read_mask_rank(py::handle mask, const RaggedLayout& layout) {
  if (mask.is_none()) return std::nullopt;
  if (!py::isinstance<py::str>(mask)) return choose_mask_rank(layout, mask.cast<std::int64_t>());
  if (mask.cast<std::string>() == "fewest") return choose_mask_rank(layout, std::nullopt);
  return layout.form.mask_rank();
}

// Nothing else may change `items`. `dtype` is that of no items. Sparse data is returned as its
// indices, values and shape.
py::tuple pad(const py::list& items, py::handle how, std::int64_t batch_dim, py::handle mask,
              py::handle destination, py::handle dtype) {
  const Pad options = read_pad(how);
  const ArrayDevice device = read_device(destination).value_or(kCpu);
  // A copy of a fraction of a millisecond keeps the GIL, which saves holding each item's storage.
  constexpr double kMostElementsWithGil = 1 << 20;
  std::optional<std::vector<Leaf>> leaves = device.is_cpu() ? borrow_tensors(items) : std::nullopt;
  bool keeps_gil = leaves.has_value();
  RaggedLayout layout = keeps_gil ? layout_of_items(*leaves, options, batch_dim) : RaggedLayout();
  if (!keeps_gil || count_elements(layout) > kMostElementsWithGil) {
    keeps_gil = false;
    leaves = read_items(items);
    layout = layout_of_items(*leaves, options, batch_dim);
  }
  PadTarget target{options.value, read_mask_rank(mask, layout), device};
  if (items.empty()) target.type_of_no_items = read_scalar_type(dtype);
  const auto copy = [&] { return pad_items(*leaves, layout, target); };
  prepare_to_copy(layout);
  const PaddedParts padded = keeps_gil ? copy() : without_gil(copy);

  const bool as_tensors = items.empty() ? !py::isinstance<py::dtype>(dtype) : is_tensor(items[0]);
  const auto* const coo = std::get_if<Composite>(&padded.data);
  return py::make_tuple(coo == nullptr
                            ? to_result(std::get<Array>(padded.data), as_tensors)
                            : py::make_tuple(to_tensor(coo->parts[0]), to_tensor(coo->parts[1]),
                                             to_tuple(coo->sizes)),
                        target.mask_rank ? to_result(padded.mask, as_tensors) : py::none(),
                        to_result(layout.sizes_array(), as_tensors), to_tuple(layout.form.dims),
                        layout.form.batch_dim);
}

RaggedLayout read_layout(ShapeView shape, py::handle sizes, const py::tuple& form) {
  return RaggedLayout::of(shape, read_dense(sizes, "sizes"), read_form(form));
}

py::object pack(py::handle data, py::handle sizes, const py::tuple& form, bool is_joined) {
  const Array padded = read_dense(data, "the data");
  const RaggedLayout layout = read_layout(padded.sizes, sizes, form);
  const Packing packing = is_joined ? Packing::kJoined : Packing::kFlat;
  return to_result(run_copy(layout, [&] { return pack_items(padded, layout, packing); }),
                   is_tensor(data));
}

py::list item_shapes(py::handle shape, py::handle sizes, const py::tuple& form) {
  const RaggedLayout layout = read_layout(read_shape(shape), sizes, form);
  Shape item = layout.slot_shape();
  py::list shapes;
  for (std::int64_t row = 0; row < layout.rows(); ++row) {
    layout.narrow_to_item(item, row);
    shapes.append(to_tuple(item));
  }
  return shapes;
}

// A `device` of None asks for a NumPy array.
py::object mask_for(py::handle shape, py::handle sizes, const py::tuple& form, py::handle device) {
  const RaggedLayout layout = read_layout(read_shape(shape), sizes, form);
  const ArrayDevice where = read_device(device).value_or(kCpu);
  return to_result(run_copy(layout, [&] { return make_mask(layout, where); }), !device.is_none());
}

std::optional<std::string> promoted_name(const py::list& dtypes) {
  ElementType common = read_scalar_type(dtypes[0]);
  for (const py::handle dtype : dtypes) common = promote_types(common, read_scalar_type(dtype));
  if (common == ElementType::kUndefined) return std::nullopt;
  return DType::of(common).name();
}

}  // namespace

void bind_ragged(py::module_& module) {
  module.def("pad", &pad);
  module.def("any_requires_grad", &any_requires_grad);
  module.def("pack", &pack);
  module.def("item_shapes", &item_shapes);
  module.def("mask_for", &mask_for);
  module.def("check_padded_alike", [](py::handle other, py::handle data, const py::tuple& form) {
    check_padded_alike(read_shape(other), read_shape(data), read_form(form));
  });
  module.def("promoted_name", &promoted_name);
  module.def("survives_cast", [](py::handle item, py::handle dtype, const std::string& name) {
    const Array array = read_dense(item, name);
    const ElementType type = read_scalar_type(dtype);
    return without_gil([&] { return survives_cast(array, type); });
  });
}

}  // namespace oxcart::python
