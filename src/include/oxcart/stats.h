#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "oxcart/batching/measures.h"
#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/node.h"
#include "oxcart/rpc/timing.h"

namespace oxcart {

using rpc::Timing;

struct ReplayStats {
  std::int64_t size = 0;  ///< The items that can be drawn.
  std::int64_t capacity = 0;
  std::int64_t bytes = 0;  ///< That it takes once it is full.
  // Counts of items.
  std::int64_t inserted = 0;
  std::int64_t sampled = 0;
  std::int64_t updated = 0;
  std::int64_t ignored = 0;  ///< By `update`, since they were evicted or another shard's.
};

struct FunctionStats {
  std::uint64_t calls = 0;
  std::uint64_t errors = 0;
  std::uint64_t refused = 0;    ///< Those of the errors for which the handler never started.
  std::uint64_t expired = 0;    ///< Their time ran out, in the queue or in the handler.
  std::uint64_t cancelled = 0;  ///< Their caller cancelled them, or was lost.
  std::uint64_t queued = 0;
  std::uint64_t running = 0;                          ///< Runs of the handler with no answer yet.
  rpc::Duration running_for{};                        ///< The age of the oldest of those.
  std::map<std::int64_t, std::uint64_t> batch_sizes;  ///< Batches by their real rows.
  std::array<std::uint64_t, 5> closed_by{};           ///< Batches by `CloseReason`.
  Positions positions;                                ///< Of padded leaves.
  Timing queue_time;                                  ///< Per call.
  Timing run_time;                                    ///< Per run of the handler.
  std::uint64_t sessions = 0;                         ///< That are open.
  std::array<std::uint64_t, 4> sessions_ended{};      ///< By `EndReason`.
  std::uint64_t streams = 0;                          ///< That have started, and not ended.
  std::uint64_t items = 0;                            ///< That its streams have sent.
  std::optional<ReplayStats> replay;                  ///< For the `sample` of a served replay.
};

/// What a peer has done with the topics of one name, as publisher and as subscriber.
struct TopicStats {
  std::uint64_t published = 0;
  std::uint64_t received = 0;
  std::uint64_t mapped = 0;  ///< Of those, the values that another process of its host had.
  std::uint64_t bytes_fetched = 0;
  std::uint64_t bytes_served = 0;    ///< As the publisher, or as a relay.
  std::uint64_t relay_failures = 0;  ///< How often a relay failed it.
  std::uint64_t hosts = 0;           ///< That it now directs large values to, as the publisher.
};

struct PeerStats {
  rpc::NodeStats node;
  std::map<std::string, FunctionStats> functions;
  std::map<std::string, TopicStats> topics{};
};

}  // namespace oxcart
