#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "accumulator/gradient_sum.h"
#include "accumulator/metric_means.h"
#include "accumulator/shared_buffers.h"
#include "groups/epoch_handle.h"

namespace oxcart {

/// What a member has gathered for a step.
struct Contribution {
  GradientSum gradients{};
  MetricMeans metrics{};
};

/// The part of a round that may differ in shape between members, which the coordinator therefore
/// folds.
struct Attachment {
  SparseByName sparse{};
  BufferMeans buffers{};
  MetricMeans metrics{};
};

/// One reduction of the members' contributions.
class Round {
 public:
  struct Total {
    Tree gradients;
    Attachment attachment;
  };

  /// `dense` is the tree of `own`'s gradients. If the members have under `least` samples in all,
  /// no data moves. With a member of the first release, only `dense` is reduced.
  Round(EpochHandle& epoch, const std::string& key, const Tree& dense, const Contribution& own,
        ArraysByName buffers, std::int64_t least, BufferPool& pool);

  const TreeFuture& future() const { return future_; }
  const ArraysByName& buffers() const { return buffers_; }
  /// Needs `future().done()`, and throws its error. Nothing if the round was short of samples.
  std::optional<Total> total() const;

 private:
  ArraysByName buffers_;
  std::int64_t least_;
  std::shared_ptr<Reduction> reduction_;
  TreeFuture future_;
};

}  // namespace oxcart
