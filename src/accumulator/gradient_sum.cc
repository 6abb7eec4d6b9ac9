#include "accumulator/gradient_sum.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>

#include <string_view>
#include <utility>

namespace oxcart {
namespace {

c10::ScalarType sum_type(const at::TensorBase& parameter) {
  return c10::promoteTypes(parameter.scalar_type(), c10::kFloat);
}

at::Tensor& gradient_of(const at::TensorBase& parameter) {
  return parameter.unsafeGetTensorImpl()->mutable_grad();
}

std::int64_t integer_at(const Tree& tree, std::size_t leaf) {
  return std::get<std::int64_t>(std::get<Value>(tree.leaves[leaf]));
}

}  // namespace

void GradientSum::take(const NamedParameters& parameters, std::int64_t samples) {
  for (const auto& [name, parameter] : parameters) {
    const at::Tensor gradient = std::exchange(gradient_of(parameter), {});
    if (!gradient.defined() || samples == 0) continue;
    if (at::Tensor& sum = sums_[name]; sum.defined()) {
      sum.add_(gradient, samples);
    } else {
      sum = gradient.to_dense().to(sum_type(parameter)).mul(samples);
    }
  }
  samples_ += samples;
}

void GradientSum::merge(GradientSum other) {
  sums_.merge(other.sums_);
  for (const auto& [name, sum] : other.sums_) sums_[name].add_(sum);
  samples_ += other.samples_;
}

// The tree is {"samples": n, "parameters": {name: (members that have a gradient, sum)}}.
Tree GradientSum::to_tree(const NamedParameters& parameters) const {
  NamedParameters trained = parameters;
  std::erase_if(trained, [](const auto& each) { return !each.second.requires_grad(); });
  TreeBuilder tree;
  tree.open(NodeKind::kDict, 2);
  tree.key(string_literal("samples"));
  tree.leaf(samples_);
  tree.key(string_literal("parameters"));
  tree.open(NodeKind::kDict, trained.size());
  for (const auto& [name, parameter] : trained) {
    const auto sum = sums_.find(name);
    const bool has_sum = sum != sums_.end();
    tree.key(string_literal(name));
    tree.open(NodeKind::kTuple, 2);
    tree.leaf(std::int64_t{has_sum ? 1 : 0});
    tree.leaf(Array::of(has_sum ? sum->second
                                : at::zeros({}, parameter.options().dtype(sum_type(parameter)))
                                      .expand(parameter.sizes())));
  }
  return std::move(tree).finish();
}

std::int64_t GradientSum::hand_out(const Tree& total, const NamedParameters& parameters) {
  const std::int64_t samples = integer_at(total, 0);
  std::map<std::string_view, std::size_t> leaves;  // By key.
  for (const Node& node : total.structure.nodes()) {
    if (node.kind == NodeKind::kTuple) leaves.emplace(node.key, node.first_leaf);
  }
  for (const auto& [name, base] : parameters) {
    const auto leaf = leaves.find(string_literal(name));
    if (leaf == leaves.end() || integer_at(total, leaf->second) == 0) continue;
    const at::Tensor parameter(base);
    at::Tensor mean(std::get<Array>(total.leaves[leaf->second + 1]).tensor());
    mean.div_(samples);
    const bool fits = parameter.is_contiguous() && parameter.dtype() == mean.dtype();
    gradient_of(parameter) = fits ? mean : at::empty_like(parameter).copy_(mean);
  }
  return samples;
}

void GradientSum::clear(const NamedParameters& parameters) {
  for (const auto& [name, parameter] : parameters) gradient_of(parameter).reset();
}

}  // namespace oxcart
