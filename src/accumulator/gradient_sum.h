#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <span>
#include <string>

#include "oxcart/batching/buffer_pool.h"
#include "oxcart/detail/array_learner.h"

namespace oxcart {

using Parameters = std::span<const detail::Parameter>;
using SparseByName = std::map<std::string, Composite>;

/// Gradients summed over samples, in float32 at least. The names in `sparse` are those of the
/// parameters whose sums are sparse. Those sums are on the host, and the others beside their
/// parameters.
class GradientSum {
 public:
  std::int64_t samples() const { return samples_; }
  const SparseByName& sparse() const { return sparse_; }
  bool is_finite() const;

  /// Adds gradients that are `scale` times a mean over `samples`. Throws `std::invalid_argument`
  /// for one whose sizes are not its parameter's.
  void add(Parameters parameters, const detail::GradientsByName& gradients,
           const std::set<std::string>& sparse, std::int64_t samples, double scale,
           BufferPool& pool);
  void merge(GradientSum other);

  /// For the group to sum. It leaves out frozen and sparse parameters, and has zeros for want of a
  /// gradient.
  Tree to_tree(Parameters parameters, const std::set<std::string>& sparse) const;
  /// Of such a tree, or of its outline.
  static std::int64_t samples_in(const Tree& tree);

 private:
  std::int64_t samples_ = 0;
  detail::ArraysByName dense_;
  SparseByName sparse_;
};

/// The means of the group's sums, in their parameters' dtypes. It divides `total` in place.
detail::GradientsByName mean_gradients(const Tree& total, const SparseByName& sparse,
                                       Parameters parameters);
bool are_finite(const detail::GradientsByName& gradients);
void add_sparse(SparseByName& sums, const std::string& name, const Composite& term);

}  // namespace oxcart
