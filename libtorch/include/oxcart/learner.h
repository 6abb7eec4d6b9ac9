#pragma once

#include <ATen/core/TensorBase.h>

#include <set>
#include <string>
#include <utility>
#include <vector>

#include "oxcart/detail/array_learner.h"
#include "oxcart/libtorch/install_peer.h"

namespace oxcart {

using NamedParameters = std::vector<std::pair<std::string, at::TensorBase>>;

/// A model and its optimizer. An `Accumulator` uses it only inside its own calls. Within `step` and
/// `flush`, gradients and inference mode are off.
class Learner : public detail::ArrayLearner {
 public:
  virtual NamedParameters parameters() = 0;
  /// A tree of texts that all members must have alike, such as the parameters' shapes.
  Tree outline() override = 0;
  /// What a joiner needs. It may point into the model.
  Tree state() override = 0;
  void load(const Tree& state) override = 0;
  /// Updates the parameters from their gradients, in the same way on every member.
  void apply() override = 0;
  /// Tensors that a forward pass may change. Each step makes them alike on all members.
  virtual NamedParameters buffers() { return {}; }
  /// Runs in the place of `apply` when the group's gradient is not finite.
  void skip() override {}

 private:
  std::vector<detail::Parameter> parameter_arrays() override;
  detail::GradientsByName take_gradients(const std::set<std::string>& sparse) override;
  void set_gradients(const detail::GradientsByName& gradients) override;
  detail::ArraysByName buffer_arrays() override;
  void write_buffers(const detail::ArraysByName& values) override;
  void run_accumulator_call(FunctionRef<void()> call) override;
};

}  // namespace oxcart
