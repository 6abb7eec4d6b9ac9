#pragma once

#include <map>
#include <optional>
#include <string>

#include "link/directory.h"
#include "link/node_state.h"
#include "net/acceptor.h"
#include "net/admission.h"
#include "net/dialler.h"
#include "net/discovery_driver.h"
#include "net/loop.h"

namespace oxcart::rpc {

/// All the state that belongs to a node's I/O thread. It is made, used and destroyed there.
class Connector {
 public:
  Connector(Loop& loop, NodeState& node_state, Directory& directory, std::uint64_t instance);
  Connector(const Connector&) = delete;
  Connector& operator=(const Connector&) = delete;

  /// Returns the bound address. Neighbours are told `advertise`, unless it is empty.
  Address listen(const Address& address, const Endpoint& endpoint, std::string_view advertise);
  void connect(const Address& address);
  /// Dials a supervised peer at `address` or, with none, no longer.
  void connect_supervised(const std::string& name, const std::optional<Address>& address);
  DialStatus dial_status(const Address& address) const;
  std::string why_unlinked(const std::string& name) const;
  void connect_to_self() { admission_.connect_to_self(); }
  /// Ends all listening and dialling. The links stay.
  void stop_connecting();

 private:
  void sweep();
  std::string dial_errors() const;
  std::optional<std::string> auth_failure() const;

  Loop& loop_;
  NodeState& node_state_;
  Directory& directory_;
  Admission admission_;
  Watch input_;
  Watch tick_;
  Watch sweep_;
  std::optional<Acceptor> acceptor_;
  std::optional<DiscoveryDriver> discovery_driver_;
  std::map<std::string, Dialler> diallers_;    // By address.
  std::map<std::string, Dialler> supervised_;  // By name.
};

}  // namespace oxcart::rpc
