#pragma once

#include <cstdint>
#include <vector>

#include "accumulator/weighted_mean.h"

namespace oxcart {

/// The sample-weighted means of some trees of numbers. A leaf that a tree lacks, or has as None, is
/// the mean of the other trees.
struct MetricMeans {
  /// These two throw `BatchError`, for a leaf that is no number and for trees that clash.
  static MetricMeans of(const Tree& tree, std::int64_t samples);
  MetricMeans merged(const MetricMeans& other) const;

  /// None if there were no trees. Integers have become float64.
  Tree result() const;

  Tree like{{}, {Value{}}};  ///< Its leaves show what kind of number each mean is to be.
  std::vector<WeightedMean> means{WeightedMean{}};
  OXCART_FIELDS(like, means)
};

}  // namespace oxcart
