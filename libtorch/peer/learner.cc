#include "oxcart/learner.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <optional>
#include <variant>

#include "oxcart/libtorch/bridge.h"

namespace oxcart {
namespace {

at::Tensor& gradient_of(const at::TensorBase& parameter) {
  return parameter.unsafeGetTensorImpl()->mutable_grad();
}

// A fused optimizer reads a gradient with its parameter's strides.
at::Tensor gradient_for(const at::TensorBase& parameter, const Leaf& mean) {
  const auto* dense = std::get_if<Array>(&mean);
  if (dense == nullptr) return tensor_of(std::get<Composite>(mean)).to(parameter.device());
  return parameter.is_contiguous() ? tensor_of(*dense).to(parameter.device())
                                   : at::empty_like(at::Tensor(parameter)).copy_(tensor_of(*dense));
}

}  // namespace

std::vector<detail::Parameter> Learner::parameter_arrays() {
  std::vector<detail::Parameter> arrays;
  for (const auto& [name, parameter] : parameters()) {
    arrays.push_back({name, array_of(parameter), parameter.requires_grad()});
  }
  return arrays;
}

detail::GradientsByName Learner::take_gradients(const std::set<std::string>& sparse) {
  detail::GradientsByName taken;
  for (const auto& [name, parameter] : parameters()) {
    const at::Tensor gradient = std::exchange(gradient_of(parameter), {});
    if (!gradient.defined()) continue;
    if (gradient.is_sparse()) {
      taken.emplace(name, composite_of(gradient));
    } else if (sparse.contains(name)) {
      taken.emplace(name, composite_of(gradient.to_dense().to_sparse(1)));
    } else {
      taken.emplace(name, array_of(gradient.to_dense()));
    }
  }
  return taken;
}

void Learner::set_gradients(const detail::GradientsByName& gradients) {
  for (const auto& [name, parameter] : parameters()) {
    const auto mean = gradients.find(name);
    gradient_of(parameter) =
        mean != gradients.end() ? gradient_for(parameter, mean->second) : at::Tensor();
  }
}

detail::ArraysByName Learner::buffer_arrays() {
  detail::ArraysByName arrays;
  for (const auto& [name, buffer] : buffers()) {
    if (buffer.layout() == c10::kStrided && !buffer.is_nested() && !buffer.is_quantized() &&
        !buffer.is_meta()) {
      arrays.emplace(name, array_of(buffer));
    }
  }
  return arrays;
}

void Learner::write_buffers(const detail::ArraysByName& values) {
  for (const auto& [name, buffer] : buffers()) {
    const auto value = values.find(name);
    if (value == values.end()) continue;
    std::optional<c10::InferenceMode> mode;
    if (buffer.is_inference()) mode.emplace();
    at::Tensor(buffer).copy_(tensor_of(value->second));
  }
}

// What an optimizer made under the caller's inference mode could not be updated by a later step.
void Learner::run_accumulator_call(FunctionRef<void()> call) {
  const c10::InferenceMode no_inference(false);
  const c10::NoGradGuard no_grad;
  call();
}

}  // namespace oxcart
