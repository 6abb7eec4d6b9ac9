#pragma once

#include <memory>

#include "oxcart/peer.h"

namespace oxcart {

class Registry;

/// Tells the members of each `Group` who else is in it. It runs until it or its peer is closed,
/// even if this handle goes. It keeps nothing that a restart would lose.
class Broker {
 public:
  explicit Broker(const Peer& peer);
  void close();

 private:
  std::shared_ptr<Registry> registry_;
};

}  // namespace oxcart
