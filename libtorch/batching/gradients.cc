#include <torch/csrc/autograd/custom_function.h>

#include <algorithm>
#include <utility>

#include "allocation.h"
#include "dense.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

// The forward pass has run already. This carries its result in, and its layout to the backward one.
struct Step final : torch::CustomClassHolder {
  Step(at::Tensor result, RaggedLayout layout, Packing packing)
      : result(std::move(result)), layout(std::move(layout)), packing(packing) {}

  static const Step& saved_in(AutogradContext* context) {
    return static_cast<const Step&>(*context->saved_data.at("step").toCapsule());
  }

  at::Tensor result;
  RaggedLayout layout;
  Packing packing;
};

at::Tensor save(AutogradContext* context, Step* step) {
  at::Tensor result = std::move(step->result);
  context->saved_data["step"] =
      c10::IValue::make_capsule(c10::make_intrusive<Step>(std::move(*step)));
  return result;
}

at::Tensor dense(const at::Tensor& gradient) {
  return gradient.layout() == c10::kStrided ? gradient : gradient.to_dense();
}

struct PadItems : torch::autograd::Function<PadItems> {
  static at::Tensor forward(AutogradContext* context, at::TensorList /*items*/, Step* step) {
    return save(context, step);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Step& step = Step::saved_in(context);
    const at::Tensor packed = pack(dense(gradients[0]), step.layout, step.packing);
    variable_list items = split_packed(packed, step.layout, step.packing);
    items.emplace_back();  // For the step.
    return items;
  }
};

struct PackItems : torch::autograd::Function<PackItems> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& /*data*/, Step* step) {
    return save(context, step);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const Step& step = Step::saved_in(context);
    const at::Tensor packed = dense(gradients[0]);
    CopyPlan plan;
    return {pad_into(empty_to_fill(step.layout.shape, packed.options()),
                     split_packed(packed, step.layout, step.packing), step.layout, {}, plan),
            {}};
  }
};

// A forward-mode tangent counts, so that torch refuses it rather than have it dropped.
bool is_tracked(const at::Tensor& tensor) {
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

}  // namespace

at::Tensor with_pad_gradient(at::Tensor data, at::TensorList items, const RaggedLayout& layout) {
  if (std::ranges::none_of(items, is_tracked)) return data;
  const bool joins = layout.form.dims.size() == 1 && layout.form.dims[0] == 0;
  Step step(std::move(data), layout, joins ? Packing::kJoined : Packing::kFlat);
  return PadItems::apply(items, &step);
}

at::Tensor with_pack_gradient(at::Tensor packed, const at::Tensor& data, const RaggedLayout& layout,
                              Packing packing) {
  if (!is_tracked(data)) return packed;
  Step step(std::move(packed), layout, packing);
  return PackItems::apply(data, &step);
}

}  // namespace oxcart
