#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <string>

#include "oxcart/batching/measures.h"
#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/node.h"

namespace oxcart {

struct Timing {
  void add(rpc::Duration sample) {
    ++count;
    total += sample;
    longest = std::max(longest, sample);
  }

  std::uint64_t count = 0;
  rpc::Duration total{};
  rpc::Duration longest{};
};

struct FunctionStats {
  std::uint64_t calls = 0;
  std::uint64_t errors = 0;
  std::uint64_t queued = 0;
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
