#pragma once

#include <ATen/core/TensorBase.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "oxcart/group.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {

using NamedParameters = std::vector<std::pair<std::string, at::TensorBase>>;

/// A model and its optimizer. An `Accumulator` uses it only inside its own calls.
class Learner {
 public:
  virtual ~Learner() = default;

  virtual NamedParameters parameters() = 0;
  /// A tree of texts that all members must have alike, such as the parameters' shapes.
  virtual Tree outline() = 0;
  /// What a joiner needs. It may point into the model.
  virtual Tree state() = 0;
  virtual void load(const Tree& state) = 0;
  /// Updates the parameters from their gradients, in the same way on every member.
  virtual void apply() = 0;
  /// Tensors that a forward pass may change. Each step makes them alike on all members.
  virtual NamedParameters buffers() { return {}; }
  /// Runs in the place of `apply` when the group's gradient is not finite.
  virtual void skip() {}
};

struct AccumulatorOptions {
  /// The samples that the group must hold for a step. With none, each member contributes once.
  std::optional<std::int64_t> batch_size;
  /// A round goes on while the next gradients are computed, which are then one version stale.
  bool overlap = false;
  /// Tells apart the accumulators of one group.
  std::string key{};
  /// The parameters whose gradients stay sparse. All others become dense.
  std::set<std::string> sparse{};
};

struct StepOptions {
  /// Numbers and dense arrays, each a mean over the step's samples. See `Accumulator::metrics`.
  std::optional<Tree> metrics{};
  /// What the loss was multiplied by. The gradients are divided by it.
  double loss_scale = 1;
};

/// Keeps the members of a group on the same weights, by applying the sample-weighted mean of their
/// gradients on each. It is for one thread at a time.
class Accumulator {
 public:
  Accumulator(const Group& group, std::shared_ptr<Learner> learner, AccumulatorOptions options);
  Accumulator(Accumulator&&) noexcept;
  ~Accumulator();

  /// Takes the parameters' gradients as the mean over `samples`, and clears them. Returns whether
  /// it has applied a step. After an exception, what it took is kept for the next call, unless
  /// that came from the learner's `apply`.
  bool step(std::int64_t samples, rpc::Interrupt interrupt = nullptr);
  bool step(std::int64_t samples, const StepOptions& options, rpc::Interrupt interrupt = nullptr);
  /// Applies the round that is under way, if there is one.
  bool flush(rpc::Interrupt interrupt = nullptr);
  /// Says that the learner was loaded from a checkpoint of that version.
  void restore(std::int64_t version);

  std::int64_t version() const;
  /// Of all members, in the last step that was applied here.
  std::int64_t samples() const;
  /// The sample-weighted mean of the metrics that went into that step, or None.
  Tree metrics() const;
  /// The steps that were skipped here, because the group's gradient was not finite.
  std::int64_t skipped() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace oxcart
