#pragma once

#include <memory>
#include <set>
#include <string>

#include "oxcart/peer.h"

namespace oxcart {

class BrokerService;

/// Tells the members of each `Group` who else is in it. It runs until it or its peer is closed,
/// even if this handle goes. It keeps nothing that a restart would lose.
class Broker {
 public:
  explicit Broker(const Peer& peer);
  void close();

 private:
  friend struct Untyped;

  /// Evicts the group's other members, without telling them. They are out until they join again.
  void keep_only(std::string group, std::set<std::string> names);

  std::shared_ptr<BrokerService> service_;
};

}  // namespace oxcart
