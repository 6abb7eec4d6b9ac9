#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "oxcart/accumulator.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {

using TensorsByName = std::map<std::string, at::Tensor>;

/// Gradients summed over samples, in float32 at least. The names in `sparse` are those of the
/// parameters whose sums are sparse.
class GradientSum {
 public:
  std::int64_t samples() const { return samples_; }
  bool is_finite() const;

  /// Adds the parameters' gradients as `scale` times a mean over `samples`, and clears them.
  void take(const NamedParameters& parameters, const std::set<std::string>& sparse,
            std::int64_t samples, double scale);
  void merge(GradientSum other);

  /// For the group to sum. It leaves out frozen and sparse parameters, and has zeros for want of a
  /// gradient.
  Tree to_tree(const NamedParameters& parameters, const std::set<std::string>& sparse) const;
  TensorsByName sparse() const;
  /// Of such a tree, or of its outline.
  static std::int64_t samples_in(const Tree& tree);
  /// Gives the parameters the means of the group's sums as their gradients. Returns whether those
  /// are finite.
  static bool hand_out(const Tree& total, const TensorsByName& sparse,
                       const NamedParameters& parameters);
  static void clear(const NamedParameters& parameters);

 private:
  std::int64_t samples_ = 0;
  TensorsByName sums_;
};

bool are_finite(const std::vector<at::Tensor>& tensors);

}  // namespace oxcart
