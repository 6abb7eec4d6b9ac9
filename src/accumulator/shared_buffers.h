#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "accumulator/weighted_mean.h"
#include "oxcart/detail/array_learner.h"

namespace oxcart {

using detail::ArraysByName;

/// The buffers that some members have changed, and their means.
struct BufferMeans {
  static BufferMeans of(const ArraysByName& changes, std::int64_t samples);
  void add(const BufferMeans& other);

  std::map<std::string, WeightedMean> means{};
  std::set<std::string> ragged{};  ///< Their shapes differ, so each member keeps its own.
  OXCART_FIELDS(means, ragged)
};

/// Keeps a model's buffers like those of the other members. It has a copy of them as they were last
/// agreed, so that only those which change need travel. It only reads `buffers`.
class SharedBuffers {
 public:
  /// Takes the buffers as they are for the agreed ones.
  void reset(const ArraysByName& buffers);
  /// Until the next `adopt`, `contribution` has every buffer: a new member may have other ones.
  void send_all_next() { sends_all_ = true; }

  // These two give copies on the host.
  ArraysByName changes(const ArraysByName& buffers) const;
  ArraysByName contribution(const ArraysByName& buffers) const;
  /// Agrees on the means of a round of `samples`, to which this member had `sent`. Returns the
  /// values that the buffers are to be given.
  ArraysByName adopt(const ArraysByName& buffers, const ArraysByName& sent,
                     const BufferMeans& total, std::int64_t samples);

  /// Whether any buffer has become infinite or NaN.
  bool has_overflowed(const ArraysByName& buffers) const;
  const ArraysByName& agreed() const { return agreed_; }

 private:
  bool has_changed(const std::string& name, const Array& buffer) const;

  ArraysByName agreed_;  // On the buffers' devices.
  ArraysByName newer_;   // Changes that an overlapped round has overwritten, for the next one.
  bool sends_all_ = true;
};

/// The values that fit a buffer and differ from it. No others may be written, since a constant may
/// be an expanded view, and a cache may have another shape.
ArraysByName values_to_write(const ArraysByName& buffers, const ArraysByName& values);

}  // namespace oxcart
