#include "gradients.h"

#include <torch/csrc/autograd/custom_function.h>

#include <utility>

namespace oxcart {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

struct SavedBackward final : torch::CustomClassHolder {
  explicit SavedBackward(Backward function) : function(std::move(function)) {}

  Backward function;
};

// The result comes by pointer, or autograd would take it for an input.
struct RaggedCopy : torch::autograd::Function<RaggedCopy> {
  static at::Tensor forward(AutogradContext* context, at::TensorList /*inputs*/, at::Tensor* result,
                            Backward* backward) {
    context->saved_data["backward"] =
        c10::IValue::make_capsule(c10::make_intrusive<SavedBackward>(std::move(*backward)));
    return std::move(*result);
  }

  static variable_list backward(AutogradContext* context, const variable_list& gradients) {
    const auto saved = context->saved_data.at("backward").toCapsule();
    variable_list inputs = static_cast<SavedBackward&>(*saved).function(gradients[0].to_dense());
    inputs.resize(inputs.size() + 2);  // For the two pointers.
    return inputs;
  }
};

}  // namespace

bool is_tracked(const at::Tensor& tensor) {
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

at::Tensor with_gradient(at::Tensor result, at::TensorList inputs, Backward backward) {
  return RaggedCopy::apply(inputs, &result, &backward);
}

}  // namespace oxcart
