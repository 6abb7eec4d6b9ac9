#include "accumulator/gradient_sum.h"

#include <ATen/ops/empty_like.h>
#include <ATen/ops/isfinite.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <cmath>
#include <complex>
#include <string_view>
#include <utility>
#include "oxcart/tree/torch_bridge.h"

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

at::Tensor values_of(const at::Tensor& tensor) {
  return tensor.is_sparse() ? tensor._values() : tensor;
}

}  // namespace

// A sum is much quicker than a look at each element, and is finite unless it overflows.
bool are_finite(const std::vector<at::Tensor>& tensors) {
  const auto is_finite = [](const at::Tensor& each) {
    return at::isfinite(each).all().item<bool>();
  };
  std::vector<std::pair<at::Tensor, at::Tensor>> summed;
  summed.reserve(tensors.size());
  for (const at::Tensor& each : tensors) summed.emplace_back(each, values_of(each).sum());
  return std::ranges::all_of(summed, [&](const auto& each) {
    return std::isfinite(std::abs(each.second.item().toComplexDouble())) ||
           is_finite(values_of(each.first));
  });
}

bool GradientSum::is_finite() const {
  std::vector<at::Tensor> sums;
  sums.reserve(sums_.size());
  for (const auto& [name, sum] : sums_) sums.push_back(sum);
  return are_finite(sums);
}

void GradientSum::take(const NamedParameters& parameters, const std::set<std::string>& sparse,
                       std::int64_t samples, double scale) {
  const double weight = static_cast<double>(samples) / scale;
  for (const auto& [name, parameter] : parameters) {
    at::Tensor gradient = std::exchange(gradient_of(parameter), {});
    if (!gradient.defined() || samples == 0) continue;
    const bool stays_sparse = sparse.contains(name);
    if (stays_sparse && !gradient.is_sparse()) gradient = gradient.to_sparse(1);
    if (gradient.is_sparse()) gradient = gradient.to(sum_type(parameter));
    if (at::Tensor& sum = sums_[name]; sum.defined()) {
      sum.add_(gradient, weight);
    } else {
      sum = (stays_sparse ? gradient : gradient.to_dense()).to(sum_type(parameter)).mul(weight);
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
Tree GradientSum::to_tree(const NamedParameters& parameters,
                          const std::set<std::string>& sparse) const {
  NamedParameters trained = parameters;
  std::erase_if(trained, [&](const auto& each) {
    return !each.second.requires_grad() || sparse.contains(each.first);
  });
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
    tree.leaf(array_of(has_sum ? sum->second
                               : at::zeros({}, parameter.options().dtype(sum_type(parameter)))
                                     .expand(parameter.sizes())));
  }
  return std::move(tree).finish();
}

TensorsByName GradientSum::sparse() const {
  TensorsByName sparse;
  for (const auto& [name, sum] : sums_) {
    if (sum.is_sparse()) sparse.emplace(name, sum.coalesce());
  }
  return sparse;
}

std::int64_t GradientSum::samples_in(const Tree& tree) { return integer_at(tree, 0); }

bool GradientSum::hand_out(const Tree& total, const TensorsByName& sparse,
                           const NamedParameters& parameters) {
  const std::int64_t samples = samples_in(total);
  std::map<std::string_view, std::size_t> leaves;  // By key.
  for (const Node& node : total.structure.nodes()) {
    if (node.kind == NodeKind::kTuple) leaves.emplace(node.key, node.first_leaf);
  }
  std::vector<at::Tensor> gradients;
  for (const auto& [name, base] : parameters) {
    const at::Tensor parameter(base);
    const auto leaf = leaves.find(string_literal(name));
    if (leaf != leaves.end() && integer_at(total, leaf->second) > 0) {
      at::Tensor mean(tensor_of(std::get<Array>(total.leaves[leaf->second + 1])));
      mean.div_(samples);
      const bool fits = parameter.is_contiguous() && parameter.dtype() == mean.dtype();
      gradients.push_back(fits ? mean : at::empty_like(parameter).copy_(mean));
    } else if (sparse.contains(name) && parameter.requires_grad()) {
      const at::Tensor mean = sparse.at(name).coalesce().div(samples);
      gradients.push_back(mean.to(parameter.device(), parameter.scalar_type()));
    } else {
      continue;
    }
    gradient_of(parameter) = gradients.back();
  }
  return are_finite(gradients);
}

void GradientSum::clear(const NamedParameters& parameters) {
  for (const auto& [name, parameter] : parameters) gradient_of(parameter).reset();
}

}  // namespace oxcart
