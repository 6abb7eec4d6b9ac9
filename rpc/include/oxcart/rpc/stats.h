#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "oxcart/rpc/clock.h"

namespace oxcart::rpc {

/// Bytes of frames, with the blocks that they hand over in shared memory.
struct Traffic {
  Traffic operator+(const Traffic& other) const {
    return {bytes_sent + other.bytes_sent, bytes_received + other.bytes_received};
  }

  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
};

struct LinkStats {
  std::string transport;       ///< "shm", "unix" or "tcp".
  bool authenticated = false;  ///< By the token. A socket is then encrypted too.
  Traffic traffic;
  std::uint64_t calls_in_flight = 0;
  std::uint64_t resumes = 0;  ///< How often a new connection has taken up where one left off.
  std::string own_host{};     ///< This end's IP address, or empty for loopback and Unix sockets.
  std::uint64_t calls_sent = 0;
  std::uint64_t calls_received = 0;
};

struct NodeStats {
  Traffic traffic;                         ///< Over all links, past ones included.
  std::map<std::string, LinkStats> links;  ///< The live ones.
  Duration uptime{};
};

/// What has come of dialling an address.
struct DialStatus {
  /// In their order.
  enum class Step : std::uint8_t { kResolve, kConnect, kGreet, kAuthenticate, kAdmit, kLinked };

  Step step = Step::kResolve;  ///< The one that failed, or that the first attempt has come to.
  std::string error{};         ///< Of the last attempt. Empty during the first, and while linked.
  std::string endpoint{};      ///< What the address resolved to.
  std::string peer{};          ///< The name of whoever is there, once it is known.
};

}  // namespace oxcart::rpc
