#pragma once

#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "directory.h"
#include "hub.h"
#include "net/admission.h"
#include "net/dialler.h"
#include "net/greeter.h"
#include "net/listener.h"
#include "net/loop.h"

namespace oxcart::rpc {

/// All the state that belongs to a node's I/O thread. It is made, used and destroyed there.
class Switchboard {
 public:
  Switchboard(Loop& loop, Hub& hub, Directory& directory, std::uint64_t instance);
  Switchboard(const Switchboard&) = delete;
  Switchboard& operator=(const Switchboard&) = delete;

  /// Returns the bound address.
  Address listen(const Address& address, const Endpoint& endpoint);
  void connect(const Address& address);
  /// Connects the link that bears this node's own name, unless that has been done.
  void connect_to_self();
  /// Ends all listening and dialling. The links stay.
  void stop_connecting();

 private:
  void add_listener(Fd socket, const std::string& socket_file);
  void greet(Fd socket);
  void sweep();
  std::string dial_errors() const;

  Loop& loop_;
  Hub& hub_;
  Directory& directory_;
  Admission admission_;
  Watch gate_;
  Watch tick_;
  Watch sweep_;
  std::list<Listener> listeners_;
  bool listens_locally_ = false;
  std::list<std::optional<Greeter>> greeters_;
  std::map<std::string, Dialler> diallers_;
};

}  // namespace oxcart::rpc
