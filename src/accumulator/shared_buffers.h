#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "accumulator/gradient_sum.h"
#include "accumulator/weighted_mean.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {

/// The buffers that some members have changed, and their means.
struct BufferMeans {
  static BufferMeans of(const TensorsByName& changes, std::int64_t samples);
  void add(const BufferMeans& other);

  std::map<std::string, WeightedMean> means{};
  std::set<std::string> ragged{};  ///< Their shapes differ, so each member keeps its own.
  OXCART_FIELDS(means, ragged)
};

/// Keeps a model's buffers like those of the other members. It has a copy of them as they were last
/// agreed, so that only those which change need travel.
class SharedBuffers {
 public:
  /// Takes the buffers as they are for the agreed ones.
  void reset(const NamedParameters& buffers);
  /// Until the next `adopt`, `contribution` has every buffer: a new member may have other ones.
  void distrust() { is_trusted_ = false; }

  /// These two give copies on the CPU.
  TensorsByName changes(const NamedParameters& buffers) const;
  TensorsByName contribution(const NamedParameters& buffers) const;
  /// Gives the buffers the means of a round of `samples`, to which this member had `sent`.
  void adopt(const NamedParameters& buffers, const TensorsByName& sent, const BufferMeans& total,
             std::int64_t samples);

  /// Whether any buffer has become infinite or NaN.
  bool has_overflowed(const NamedParameters& buffers) const;
  void roll_back(const NamedParameters& buffers) const { overwrite(buffers, agreed_); }
  /// It leaves out those of other shapes.
  static void overwrite(const NamedParameters& buffers, const TensorsByName& values);

 private:
  bool has_changed(const std::string& name, const at::Tensor& buffer) const;

  TensorsByName agreed_;  // On the buffers' devices.
  TensorsByName newer_;   // Changes that an overlapped round has overwritten, for the next one.
  bool is_trusted_ = false;
};

}  // namespace oxcart
