#pragma once

#include <cstdint>
#include <optional>

#include "oxcart/tree/convert.h"

namespace oxcart {

/// The mean of some arrays on the host, by their samples. Arrays that are all equal keep their
/// bits. Integers and bools are not averaged: the first one stays.
struct WeightedMean {
  /// Returns false, and changes nothing, if the shapes differ.
  bool add(const WeightedMean& other);

  std::int64_t weight = 0;
  std::optional<Array> value{};  ///< In float64 once it is of arrays that differ.
  OXCART_FIELDS(weight, value)
};

/// In float64, or in complex128.
Array widest(const Array& array);

}  // namespace oxcart
