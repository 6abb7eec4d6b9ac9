#include "oxcart/batching/convert.h"

#include <array>
#include <string>
#include <utility>

#include "oxcart/batching/padded_array.h"
#include "oxcart/batching/padding.h"

namespace oxcart::detail {

void write_tensor(TreeBuilder& out, const at::TensorBase& tensor) {
  if (!tensor.defined()) return out.leaf(Value());
  if (tensor.is_quantized()) throw EncodeError("only Python can encode a quantized tensor");
  if (tensor.is_nested() || tensor.layout() != c10::kStrided) return out.leaf(composite_of(tensor));
  out.leaf(array_of(tensor));
}

at::Tensor read_tensor(const Subtree& in) {
  const Composite* const composite = in.composite();
  if (composite == nullptr) return tensor_of(in.to_array());
  if (composite->kind >= CompositeKind::kJagged) in.refuse("a tensor that C++ can hold");
  return tensor_of(*composite);
}

void Converter<c10::Device>::write(TreeBuilder& out, const c10::Device& device) {
  out.leaf(Value(TypedValue{"torch:device", string_literal(device.str())}));
}

c10::Device Converter<c10::Device>::read(const Subtree& in) {
  const std::string name = in.to_text("a torch.device");
  try {
    return {name};
  } catch (const c10::Error&) {
    in.refuse("a torch.device");
  }
}

void Converter<c10::ScalarType>::write(TreeBuilder& out, c10::ScalarType type) {
  out.leaf(Value(static_cast<std::int64_t>(type)));
}

c10::ScalarType Converter<c10::ScalarType>::read(const Subtree& in) {
  constexpr auto kLast = static_cast<int>(c10::ScalarType::Undefined);
  if (in.typed() == nullptr) return static_cast<c10::ScalarType>(in.to_signed(0, kLast));
  const auto& dtypes = c10::getStringToDtypeMap();
  const auto found = dtypes.find(in.to_text("a torch.dtype"));
  if (found == dtypes.end()) in.refuse("a torch.dtype");
  return found->second;
}

void Converter<Padded>::write(TreeBuilder& out, const Padded& padded) {
  open_padded(out, padded.form);
  for (const at::Tensor* part : {&padded.data, &padded.mask, &padded.sizes}) {
    write_tensor(out, *part);
  }
}

Padded Converter<Padded>::read(const Subtree& in) {
  Raggedness form = read_padded_form(in);
  auto [data, mask, sizes] = detail::read<std::array<at::Tensor, 3>>(in);
  return {std::move(data), std::move(mask), std::move(sizes), std::move(form)};
}

}  // namespace oxcart::detail
