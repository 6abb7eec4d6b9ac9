#include "oxcart/batching/padded_array.h"

#include <array>
#include <utility>

#include "oxcart/batching/pad_arrays.h"
#include "oxcart/tree/convert.h"
#include "ragged/padded_node.h"

namespace oxcart {

PaddedArray PaddedArray::of(const std::vector<Array>& items, const Pad& pad,
                            std::int64_t batch_dim) {
  const std::vector<Leaf> leaves(items.begin(), items.end());
  const RaggedLayout layout = layout_of_items(leaves, pad, batch_dim);
  PaddedParts parts = pad_items(leaves, layout, {pad.value, layout.form.mask_rank()});
  return {std::get<Array>(std::move(parts.data)), std::move(parts.mask), layout.sizes_array(),
          layout.form};
}

PaddedArray PaddedArray::like(Array other) const {
  check_padded_alike(other.sizes, data.sizes, form);
  const RaggedLayout layout = RaggedLayout::of(other.sizes, sizes, form);
  const bool mask_fits =
      mask.device == other.device && mask.sizes == layout.mask_shape(layout.form.mask_rank());
  Array own_mask = mask_fits ? mask : make_mask(layout, other.device);
  return {std::move(other), std::move(own_mask), sizes, form};
}

std::vector<Array> PaddedArray::unpad() const {
  const RaggedLayout layout = RaggedLayout::of(data.sizes, sizes, form);
  const Array packed = pack_items(data, layout, Packing::kFlat);
  std::vector<Array> items;
  Shape shape = layout.slot_shape();
  const char* next = packed.data;
  for (std::int64_t row = 0; row < layout.rows(); ++row) {
    layout.narrow_to_item(shape, row);
    Array& item =
        items.emplace_back(Array::over(packed.kind, packed.dtype, shape, next, packed.buffer));
    item.device = packed.device;
    next += item.nbytes();
  }
  return items;
}

namespace detail {

void open_padded(TreeBuilder& out, const Raggedness& form) { open_padded_node(out, form); }

Raggedness read_padded_form(const Subtree& in) {
  if (!is_padded_node(in.node(), in.structure())) in.refuse("a Padded");
  return form_of_padded_node(in.node());
}

void Converter<PaddedArray>::write(TreeBuilder& out, const PaddedArray& padded) {
  open_padded(out, padded.form);
  for (const Array* part : {&padded.data, &padded.mask, &padded.sizes}) detail::write(out, *part);
}

PaddedArray Converter<PaddedArray>::read(const Subtree& in) {
  Raggedness form = read_padded_form(in);
  auto [data, mask, sizes] = detail::read<std::array<Array, 3>>(in);
  return {std::move(data), std::move(mask), std::move(sizes), std::move(form)};
}

}  // namespace detail
}  // namespace oxcart
