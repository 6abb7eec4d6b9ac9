#include "dense.h"

#include <c10/util/accumulate.h>

#include <utility>

#include "allocation.h"
#include "oxcart/tree/torch_bridge.h"
#include "ragged/slots.h"
#include "split.h"

namespace oxcart {
namespace {

// Whether a contiguous tensor's bytes are its values, and are all there.
bool is_plain(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet kLazy({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative,
                                       c10::DispatchKey::ZeroTensor,
                                       c10::DispatchKey::Functionalize});
  return !tensor.key_set().has_any(kLazy) && tensor.has_storage() &&
         (tensor.storage_offset() + tensor.numel()) * tensor.itemsize() <=
             tensor.storage().nbytes();
}

// Its results may be written to, which is safe because nothing else holds `whole`.
std::vector<at::Tensor> split(const at::Tensor& whole, c10::IntArrayRef sizes, std::int64_t dim) {
  return split_in_tree(whole, sizes, dim, &at::Tensor::unsafe_split_with_sizes);
}

}  // namespace

at::Tensor pad_into(at::Tensor data, at::TensorList items, const RaggedLayout& layout,
                    const Pattern& pattern, CopyPlan& plan) {
  const Array padded = array_of(data);
  const Slots slots(padded, layout.form);
  std::vector<Buffer> resolved;  // Copies of the items that are lazy views.
  for (std::int64_t row = 0; row < layout.rows(); ++row) {
    if (slots.are_sequences() && items[row].is_contiguous() && is_plain(items[row])) {
      const auto* source = static_cast<const char*>(items[row].const_data_ptr());
      slots.put_sequence(row, source, layout.sizes[row], pattern, plan);
      continue;
    }
    Array item = array_of(items[row]);
    slots.put(row, item, pattern, plan);
    if (item.buffer.data() != items[row].storage().data())
      resolved.push_back(std::move(item.buffer));
  }
  plan.run();
  return with_pad_gradient(std::move(data), items, layout);
}

at::Tensor pack(const at::Tensor& data, const RaggedLayout& layout, Packing packing) {
  at::Tensor packed = empty_to_fill(layout.packed_shape(packing), data.options());
  const Array source = array_of(data);
  CopyPlan plan;
  if (data.is_cpu()) plan.expect_runs(layout.rows(), static_cast<std::int64_t>(packed.nbytes()));
  plan_unpad(array_of(packed), packing, source, layout, plan);
  plan.run();
  return with_pack_gradient(std::move(packed), data, layout, packing);
}

std::vector<at::Tensor> split_packed(const at::Tensor& packed, const RaggedLayout& layout,
                                     Packing packing) {
  if (layout.rows() == 0) return {};
  if (packing == Packing::kJoined) {
    return split(packed, layout.sizes, layout.form.dims[0]);
  }
  Shape item = layout.slot_shape();
  std::vector<std::int64_t> elements(layout.rows());
  for (std::int64_t row = 0; row < layout.rows(); ++row) {
    layout.narrow_to_item(item, row);
    elements[row] = c10::multiply_integers(item);
  }
  std::vector<at::Tensor> items = split(packed, elements, 0);
  for (std::int64_t row = 0; row < layout.rows(); ++row) {
    layout.narrow_to_item(item, row);
    items[row] = items[row].view(item);
  }
  return items;
}

}  // namespace oxcart
