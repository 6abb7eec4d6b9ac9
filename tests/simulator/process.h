#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "ledger.h"
#include "network.h"
#include "protocol/budget.h"
#include "protocol/function_list.h"
#include "protocol/handshake.h"
#include "world.h"

namespace oxcart::rpc::simulator {

class FakeLink;
class FakeService;

/// What the processes of one run have in common.
struct Cluster {
  World world;
  Network network;
  Ledger ledger{world};
  /// Stands for all shared memory. Blocks are found by their offsets, and adopted once.
  std::map<std::uint64_t, Block> arena{};
  std::uint64_t last_offset = 0;
  std::uint64_t resumes = 0;
  std::uint64_t admissions = 0;
  std::uint64_t lives = 0;
  std::uint64_t largest_call = 0;  ///< In credit.
};

/// In the place of a `BoundLink`.
struct FakeSession {
  Record* opening;
  std::shared_ptr<FakeLink> link;
  std::uint64_t life;
};

/// What the parts of one node share.
struct Process {
  void sweep_by(TimePoint time) {
    sweep_at = std::min(sweep_at, time);
    host.wake_by(time);
  }
  /// A real sweep runs on another thread, so much may happen first.
  void sweep_soon() { sweep_by(world.now + world.random.up_to(1ms)); }

  Cluster& cluster;
  World& world;
  Host& host;
  const Hello own;
  FakeService& service;
  std::map<std::string, std::shared_ptr<FakeLink>> links{};
  std::vector<FakeSession> sessions{};
  Budget budget{own.limits.max_total_queued_bytes};
  FunctionList functions{};
  TimePoint sweep_at = kNever;
  std::uint64_t last_attempt = 0;
  std::uint32_t unanswered = 0;
  bool has_credit_news = false;
};

}  // namespace oxcart::rpc::simulator
