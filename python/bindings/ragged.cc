#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <utility>
#include <vector>

#include "bindings.h"
#include "gil.h"
#include "options.h"
#include "oxcart/batching/chunks.h"
#include "oxcart/batching/padding.h"
#include "oxcart/tree/torch_bridge.h"
#include "torch_scaffold.h"

namespace oxcart::python {
namespace {

// The tensors of a list that nothing else changes. Counting a reference to each would cost a call
// into Python, and as much as copying a short sequence.
class Borrowed {
 public:
  explicit Borrowed(const py::list& list) {
    for (const py::handle tensor : list)
      unpack(tensor);  // May throw, which the next loop must not.
    tensors_.reserve(list.size());
    for (const py::handle tensor : list)
      tensors_.emplace_back(Handle::reclaim(unpack(tensor).unsafeGetTensorImpl()));
  }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed() {
    for (at::Tensor& tensor : tensors_) tensor.unsafeReleaseTensorImpl();
  }

  at::TensorList all() const { return tensors_; }

 private:
  using Handle = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;
  std::vector<at::Tensor> tensors_;
};

std::optional<c10::Device> read_torch_device(py::handle device) {
  if (device.is_none()) return std::nullopt;
  return c10::Device(std::string(py::str(device)));
}

// `form` is `(dims, batch_dim, side)`.
Raggedness read_form(const py::tuple& form) {
  return {read_shape(form[0]), form[1].cast<std::int64_t>(), read_side(form[2])};
}

py::tuple pad_items(const py::list& items, py::handle how, std::int64_t batch_dim,
                    py::handle device) {
  const Borrowed tensors(items);
  const PadOptions options{read_pad(how), batch_dim, read_torch_device(device)};
  const Padded padded = without_gil([&] { return pad(tensors.all(), options); });
  py::list dims;
  for (const std::int64_t dim : padded.form.dims) dims.append(dim);
  return py::make_tuple(wrap(padded.data), wrap(padded.mask), wrap(padded.sizes), py::tuple(dims),
                        padded.form.batch_dim);
}

py::object pad_data(const py::list& items, py::handle how, std::int64_t batch_dim) {
  const Borrowed tensors(items);
  const PadOptions options{read_pad(how), batch_dim};
  return wrap(without_gil([&] { return pad_without_mask(tensors.all(), options); }));
}

py::tuple tensor_and_mask(const py::list& items, std::optional<std::int64_t> mask_dim) {
  const Borrowed tensors(items);
  const auto [data, mask] = without_gil([&] { return to_tensor_mask(tensors.all(), mask_dim); });
  return py::make_tuple(wrap(data), wrap(mask));
}

py::object mask_like(py::handle data, py::handle mask, py::handle sizes, const py::tuple& form,
                     py::handle other) {
  const Padded padded{unpack(data), unpack(mask), unpack(sizes), read_form(form)};
  const at::Tensor& tensor = unpack(other);
  return wrap(without_gil([&] { return padded.like(tensor); }).mask);
}

template <auto Unpad>
auto unpad_by(py::handle data, py::handle sizes, const py::tuple& form) {
  const at::Tensor& padded = unpack(data);
  const at::Tensor& item_sizes = unpack(sizes);
  const Raggedness raggedness = read_form(form);
  return without_gil([&] { return Unpad(padded, item_sizes, raggedness); });
}

template <auto Unpad>
py::object unpad_to_tensor(py::handle data, py::handle sizes, const py::tuple& form) {
  return wrap(unpad_by<Unpad>(data, sizes, form));
}

py::list unpad_to_list(py::handle data, py::handle sizes, const py::tuple& form) {
  py::list items;
  for (const at::Tensor& item : unpad_by<unpad>(data, sizes, form)) items.append(wrap(item));
  return items;
}

}  // namespace

void bind_ragged(py::module_& module) {
  module.def("pad", &pad_items);
  module.def("pad_without_mask", &pad_data);
  module.def("to_tensor_mask", &tensor_and_mask);
  module.def("mask_like", &mask_like);
  module.def("unpad_list", &unpad_to_list);
  module.def("unpad_packed", &unpad_to_tensor<unpad_packed>);
  module.def("unpad_nested", &unpad_to_tensor<unpad_nested>);

  py::class_<ChunkJoiner>(module, "ChunkJoiner")
      .def(py::init([](std::int64_t rows, std::int64_t dim, py::handle out_device) {
        return ChunkJoiner(rows, {dim, read_torch_device(out_device)});
      }))
      .def("add",
           [](ChunkJoiner& joiner, py::handle output, std::int64_t input_rows) {
             const at::Tensor& tensor = unpack(output);
             without_gil([&] { joiner.add(tensor, input_rows); });
           })
      .def("finish", [](ChunkJoiner& joiner) {
        return wrap(without_gil([&] { return std::move(joiner).finish(); }));
      });
}

}  // namespace oxcart::python
