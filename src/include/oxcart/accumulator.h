#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>

#include "oxcart/detail/array_learner.h"
#include "oxcart/group.h"

#ifdef OXCART_LIBTORCH
#include "oxcart/learner.h"
#endif

namespace oxcart {

struct AccumulatorOptions {
  /// The samples that the group must hold for a step. With none, each member contributes once.
  std::optional<std::int64_t> batch_size{};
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
/// gradients on each. It is for one thread at a time, but any thread may call its const methods.
class Accumulator {
 public:
  /// With libtorch, `learner` is an `oxcart::Learner`.
  Accumulator(const Group& group, std::shared_ptr<detail::ArrayLearner> learner,
              AccumulatorOptions options);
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
