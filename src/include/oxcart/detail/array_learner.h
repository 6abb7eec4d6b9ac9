#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "oxcart/base/function_ref.h"
#include "oxcart/tree/tree.h"

namespace oxcart::detail {

using ArraysByName = std::map<std::string, Array>;
/// Each is an array or a COO tensor.
using GradientsByName = std::map<std::string, Leaf>;

struct Parameter {
  std::string name;
  Array value;
  bool is_trained = true;  ///< It is not frozen.
};

/// A model and its optimizer, as an `Accumulator` sees them. The accumulator does the arithmetic,
/// and asks here for what only the model's framework can do. It calls these only inside its own
/// calls, on their thread. `oxcart::Learner` and the Python package each implement it.
class ArrayLearner {
 public:
  virtual ~ArrayLearner() = default;

  /// A tree of texts that all members must have alike, such as the parameters' shapes.
  virtual Tree outline() = 0;
  /// What a joiner needs. It may point into the model.
  virtual Tree state() = 0;
  virtual void load(const Tree& state) = 0;
  /// Updates the parameters from their gradients, in the same way on every member.
  virtual void apply() = 0;
  /// Runs in the place of `apply` when the group's gradient is not finite.
  virtual void skip() {}

  /// Views of the parameters, which are only read.
  virtual std::vector<Parameter> parameter_arrays() = 0;
  /// Takes the gradients away from the parameters that have one. Those named in `sparse` must come
  /// as COO tensors.
  virtual GradientsByName take_gradients(const std::set<std::string>& sparse) = 0;
  /// Gives the named parameters these gradients, and all others none. Each has its parameter's
  /// dtype and sizes, but may be on the host.
  virtual void set_gradients(const GradientsByName& gradients) = 0;

  /// Views of the dense arrays that a forward pass may change, which are only read.
  virtual ArraysByName buffer_arrays() { return {}; }
  /// Copies each value into the buffer of that name, in a way that autograd notices.
  virtual void write_buffers(const ArraysByName& /*values*/) {}

  /// Runs each of the accumulator's calls, so that the framework can turn its gradients off.
  virtual void run_accumulator_call(FunctionRef<void()> call) { call(); }
};

}  // namespace oxcart::detail
