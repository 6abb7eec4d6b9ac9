#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <string>

#include "net/admission.h"
#include "net/endpoint.h"
#include "net/handshake_driver.h"
#include "net/listener.h"
#include "net/loop.h"

namespace oxcart::rpc {

/// A node's listeners, and the connections that they have accepted and that have yet to become
/// links. For the I/O thread.
class Acceptor {
 public:
  Acceptor(Loop& loop, Admission& admission) : loop_(loop), admission_(admission) {}
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;

  /// Returns the bound address.
  Address listen(const Address& address, const Endpoint& endpoint);

 private:
  void add_listener(Fd socket, const std::string& socket_file);
  void start_handshake(Fd socket);
  void make_room(const std::string& why);
  void warn(const std::string& message);

  Loop& loop_;
  Admission& admission_;
  std::list<Listener> listeners_;
  bool listens_locally_ = false;
  std::list<std::optional<HandshakeDriver>> handshake_drivers_;  // Oldest first.
  TimePoint quiet_until_;
  std::uint64_t unlogged_ = 0;
};

}  // namespace oxcart::rpc
