#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "oxcart/batching/measures.h"
#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/node.h"

namespace oxcart {

/// Durations, as a histogram. Its bounds run from 1 µs to 9,000 s, each within 15% of the last, and
/// include 1, 2.5 and 5 times every power of ten.
struct Timing {
  void add(rpc::Duration sample);
  /// A bound that `percent` of the samples are within. Zero if there are none.
  rpc::Duration percentile(double percent) const;
  /// The upper bound and the count of each bucket that has samples, in rising order. Samples past
  /// the last bound are given with `longest`.
  std::vector<std::pair<rpc::Duration, std::uint64_t>> histogram() const;

  std::uint64_t count = 0;
  rpc::Duration total{};
  rpc::Duration longest{};

 private:
  static constexpr std::size_t kBuckets = 201;

  std::array<std::uint64_t, kBuckets> buckets_{};
};

struct FunctionStats {
  std::uint64_t calls = 0;
  std::uint64_t errors = 0;
  std::uint64_t queued = 0;
  std::uint64_t running = 0;                          ///< Runs of the handler with no answer yet.
  rpc::Duration running_for{};                        ///< The age of the oldest of those.
  std::map<std::int64_t, std::uint64_t> batch_sizes;  ///< Batches by their real rows.
  std::array<std::uint64_t, 5> closed_by{};           ///< Batches by `CloseReason`.
  Positions positions;                                ///< Of padded leaves.
  Timing queue_time;                                  ///< Per call.
  Timing run_time;                                    ///< Per run of the handler.
};

struct PeerStats {
  rpc::NodeStats node;
  std::map<std::string, FunctionStats> functions;
};

}  // namespace oxcart
