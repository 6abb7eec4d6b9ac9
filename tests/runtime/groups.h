#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <cstddef>
#include <deque>
#include <future>
#include <string>
#include <tuple>
#include <vector>

#include "oxcart/broker.h"
#include "oxcart/untyped.h"

namespace oxcart::test {

inline rpc::TimePoint soon() { return rpc::Clock::now() + std::chrono::seconds(30); }

/// A broker, and the members of one group.
class WithBroker : public testing::Test {
 protected:
  WithBroker() { std::ignore = Broker(broker); }

  Peer& add_peer(const PeerOptions& options = {}) {
    Peer& peer = peers.emplace_back(options);
    peer.connect(address);
    return peer;
  }

  /// Adds a member to `groups`, and waits until they are all in one epoch.
  void join(std::vector<Group>& groups, const GroupSetup& setup = {},
            const PeerOptions& options = {}) {
    groups.push_back(Untyped::join(add_peer(options), name, setup));
    for (const Group& group : groups) group.wait(groups.size(), soon());
  }

  /// A new group, oldest first.
  std::vector<Group> found(const std::vector<GroupSetup>& members,
                           const PeerOptions& options = {}) {
    if (!peers.empty()) name += '+';
    std::vector<Group> groups;
    for (const GroupSetup& setup : members) join(groups, setup, options);
    return groups;
  }

  Peer broker{{.name = "broker"}};
  const std::string address = broker.listen();
  std::deque<Peer> peers;
  std::string name = "group";  ///< Of the latest group.
};

/// Runs `work(rank)` for each rank on a thread of its own, and returns the results.
template <typename Work>
auto in_threads(std::size_t count, const Work& work) {
  using Result = decltype(work(count));
  std::vector<std::future<Result>> running;
  running.reserve(count);
  for (std::size_t rank = 0; rank < count; ++rank) {
    running.push_back(std::async(std::launch::async, work, rank));
  }
  std::vector<Result> results;
  results.reserve(count);
  for (auto& each : running) results.push_back(each.get());
  return results;
}

}  // namespace oxcart::test
