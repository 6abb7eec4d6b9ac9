#include "accumulator/gradient_sum.h"

#include <fmt/format.h>

#include <array>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

#include "accumulator/sparse_sum.h"
#include "groups/collectives/arithmetic.h"
#include "oxcart/batching/copy_plan.h"

namespace oxcart {
namespace {

Array empty_sum(const Array& parameter, ShapeView sizes) {
  return Array::empty(ArrayKind::kTensor, DType::of(sum_type(parameter)), sizes, parameter.device);
}

// The sums that one share begins on the host lie in one slab, which the next step uses again:
// faulting in fresh pages would cost more than all the arithmetic.
std::int64_t bytes_in_slab(const Array& parameter) {
  if (!parameter.device.is_cpu()) return 0;
  constexpr auto kAlignment = static_cast<std::int64_t>(Buffer::kAlignment);
  const std::int64_t bytes =
      element_count(parameter.sizes) * DType::of(sum_type(parameter)).itemsize;
  return (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

// It moves the slab's start past the sum.
Array place_sum(const Array& parameter, Array& slab) {
  if (!parameter.device.is_cpu()) return empty_sum(parameter, parameter.sizes);
  char* const data = std::exchange(slab.data, slab.data + bytes_in_slab(parameter));
  return Array::over(ArrayKind::kTensor, DType::of(sum_type(parameter)), parameter.sizes, data,
                     slab.buffer);
}

Array zero_sum(const Array& parameter, ShapeView sizes) {
  Array zeros = empty_sum(parameter, sizes);
  CopyPlan plan;
  plan.fill({zeros.data, zeros.strides, zeros.sizes, zeros.dtype.itemsize, zeros.device}, {});
  plan.run();
  return zeros;
}

// Zeros of the parameter's sizes, which take the memory of one.
Array broadcast_zero(const Array& parameter) {
  Array zeros = zero_sum(parameter, {});
  zeros.sizes = parameter.sizes;
  zeros.strides = Shape(parameter.sizes.size());
  return zeros;
}

void check_gradient(const detail::Parameter& parameter, const Leaf& gradient) {
  const auto* dense = std::get_if<Array>(&gradient);
  const ShapeView sizes = dense != nullptr ? dense->sizes : std::get<Composite>(gradient).sizes;
  if (sizes == ShapeView(parameter.value.sizes)) return;
  throw std::invalid_argument(
      fmt::format("the parameter '{}' has shape {}, but its gradient has {}", parameter.name,
                  describe(parameter.value.sizes), describe(sizes)));
}

Composite scaled(const Composite& sparse, double factor) {
  Composite product = sparse;
  const Array& values = values_of(sparse);
  product.parts[1] = Array::empty(ArrayKind::kTensor, DType::of(sum_type(values)), values.sizes);
  assign_scaled(std::array{Operands{product.parts[1], values}}, factor);
  return product;
}

std::int64_t integer_at(const Tree& tree, std::size_t leaf) {
  return std::get<std::int64_t>(std::get<Value>(tree.leaves[leaf]));
}

// The array that holds a gradient's numbers.
template <typename AnyLeaf>
auto& numbers_of(AnyLeaf& gradient) {
  auto* const dense = std::get_if<Array>(&gradient);
  return dense != nullptr ? *dense : std::get<Composite>(gradient).parts[1];
}

}  // namespace

bool GradientSum::is_finite() const {
  std::vector<Array> sums;
  sums.reserve(dense_.size() + sparse_.size());
  for (const auto& [name, sum] : dense_) sums.push_back(sum);
  for (const auto& [name, sum] : sparse_) sums.push_back(values_of(sum));
  return are_finite(sums);
}

void GradientSum::add(Parameters parameters, const detail::GradientsByName& gradients,
                      const std::set<std::string>& sparse, std::int64_t samples, double scale,
                      BufferPool& pool) {
  if (samples == 0) return;
  std::int64_t slab_bytes = 0;
  for (const detail::Parameter& parameter : parameters) {
    const auto gradient = gradients.find(parameter.name);
    if (gradient == gradients.end()) continue;
    check_gradient(parameter, gradient->second);
    if (std::holds_alternative<Array>(gradient->second) && !dense_.contains(parameter.name)) {
      slab_bytes += bytes_in_slab(parameter.value);
    }
  }
  Array slab = pool.allocate(ArrayKind::kTensor, DType::of(ElementType::kUInt8), {slab_bytes});
  const double weight = static_cast<double>(samples) / scale;
  detail::ArraysByName begun;  // They join the others only once they hold numbers.
  std::vector<Operands> firsts;
  std::vector<Operands> laters;
  for (const auto& [name, value, is_trained] : parameters) {
    const auto found = gradients.find(name);
    if (found == gradients.end()) continue;
    const Leaf& gradient = found->second;
    const auto sum = dense_.find(name);
    if (sparse.contains(name)) {
      add_sparse(sparse_, name, scaled(std::get<Composite>(gradient), weight));
    } else if (const auto* rows = std::get_if<Composite>(&gradient)) {
      add_scaled(sum != dense_.end() ? sum->second : begun[name] = zero_sum(value, value.sizes),
                 *rows, weight);
    } else if (sum != dense_.end()) {
      laters.push_back({sum->second, std::get<Array>(gradient)});
    } else {
      firsts.push_back({begun[name] = place_sum(value, slab), std::get<Array>(gradient)});
    }
  }
  assign_scaled(firsts, weight);
  add_scaled(laters, weight);
  dense_.merge(begun);
  samples_ += samples;
}

void GradientSum::merge(GradientSum other) {
  dense_.merge(other.dense_);
  std::vector<Operands> shared;
  shared.reserve(other.dense_.size());
  for (const auto& [name, sum] : other.dense_) shared.push_back({dense_.at(name), sum});
  add_scaled(shared, 1);
  for (const auto& [name, sum] : other.sparse_) add_sparse(sparse_, name, sum);
  samples_ += other.samples_;
}

// The tree is {"samples": n, "parameters": {name: (members that have a gradient, sum)}}.
Tree GradientSum::to_tree(Parameters parameters, const std::set<std::string>& sparse) const {
  std::vector<const detail::Parameter*> included;
  for (const detail::Parameter& each : parameters) {
    if (each.is_trained && !sparse.contains(each.name)) included.push_back(&each);
  }
  TreeBuilder tree;
  tree.open(NodeKind::kDict, 2);
  tree.text_key("samples");
  tree.leaf(samples_);
  tree.text_key("parameters");
  tree.open(NodeKind::kDict, included.size());
  for (const detail::Parameter* parameter : included) {
    const auto sum = dense_.find(parameter->name);
    const bool has_sum = sum != dense_.end();
    tree.text_key(parameter->name);
    tree.open(NodeKind::kTuple, 2);
    tree.leaf(std::int64_t{has_sum ? 1 : 0});
    tree.leaf(has_sum ? sum->second : broadcast_zero(parameter->value));
  }
  return std::move(tree).finish();
}

std::int64_t GradientSum::samples_in(const Tree& tree) { return integer_at(tree, 0); }

detail::GradientsByName mean_gradients(const Tree& total, const SparseByName& sparse,
                                       Parameters parameters) {
  std::map<std::string_view, std::size_t> leaves;  // By key.
  for (const TreeNode& node : total.structure.nodes()) {
    if (node.kind == NodeKind::kTuple) leaves.emplace(node.key, node.first_leaf);
  }
  detail::GradientsByName means;
  std::vector<Array> sums;
  for (const auto& [name, value, is_trained] : parameters) {
    const auto leaf = leaves.find(string_literal(name));
    if (leaf != leaves.end() && integer_at(total, leaf->second) > 0) {
      sums.push_back(numbers_of(means[name] = total.leaves[leaf->second + 1]));
    } else if (sparse.contains(name) && is_trained) {
      sums.push_back(numbers_of(means[name] = sparse_sum({&sparse.at(name), 1})));
    }
  }
  divide(sums, static_cast<double>(GradientSum::samples_in(total)));
  for (const detail::Parameter& parameter : parameters) {
    const auto mean = means.find(parameter.name);
    if (mean == means.end()) continue;
    check_gradient(parameter, mean->second);
    numbers_of(mean->second) = as_type(numbers_of(mean->second), parameter.value.dtype.scalar);
  }
  return means;
}

bool are_finite(const detail::GradientsByName& gradients) {
  std::vector<Array> numbers;
  numbers.reserve(gradients.size());
  for (const auto& [name, gradient] : gradients) numbers.push_back(numbers_of(gradient));
  return are_finite(numbers);
}

void add_sparse(SparseByName& sums, const std::string& name, const Composite& term) {
  const auto sum = sums.find(name);
  Composite total =
      sum == sums.end() ? sparse_sum({&term, 1}) : sparse_sum(std::array{sum->second, term});
  sums.insert_or_assign(name, std::move(total));
}

}  // namespace oxcart
