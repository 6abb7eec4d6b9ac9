#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <map>
#include <string>

#include "oxcart/accumulator.h"

namespace oxcart {

/// Gradients summed over samples, in float32 at least.
class GradientSum {
 public:
  std::int64_t samples() const { return samples_; }

  /// Adds the parameters' gradients as a mean over `samples`, and clears them.
  void take(const NamedParameters& parameters, std::int64_t samples);
  void merge(GradientSum other);

  /// For the group to sum. It leaves frozen parameters out, and has zeros for want of a gradient.
  Tree to_tree(const NamedParameters& parameters) const;
  /// Gives the parameters the mean of such a sum as their gradients. Returns its samples.
  static std::int64_t hand_out(const Tree& total, const NamedParameters& parameters);
  static void clear(const NamedParameters& parameters);

 private:
  std::int64_t samples_ = 0;
  std::map<std::string, at::Tensor> sums_;
};

}  // namespace oxcart
