#include "oxcart/batching/padded_array.h"

#include <array>
#include <utility>

#include "oxcart/tree/convert.h"
#include "ragged/padded_node.h"

namespace oxcart::detail {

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

}  // namespace oxcart::detail
