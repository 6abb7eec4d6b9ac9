#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/timing.h"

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
  bool is_up = false;  ///< Its handshake has ended at both ends.
};

/// How the calls that a node made to one function have ended. Each is in one of the counts.
struct CallStats {
  std::uint64_t succeeded = 0;
  std::uint64_t failed = 0;  ///< The handler raised, or a value could not be encoded or batched.
  std::uint64_t timed_out = 0;
  std::uint64_t cancelled = 0;
  std::uint64_t lost = 0;
  std::uint64_t refused = 0;  ///< With `kNoSuchFunction`, `kOverloaded` or `kAuth`.
  Timing latency;             ///< From the start of each that was answered or timed out.
};

struct NodeStats {
  /// `calls` has at most this many functions. It counts the rest together, under `kOtherFunctions`.
  static constexpr std::size_t kMaxFunctions = 256;
  static constexpr std::string_view kOtherFunctions = "oxcart/other";

  Traffic traffic;                         ///< Over all links, past ones included.
  std::map<std::string, LinkStats> links;  ///< The live ones.
  Duration uptime{};
  /// The calls that the node made, by function, over all links. Reserved functions are left out.
  std::map<std::string, CallStats> calls{};

  // These two count calls that came to the node.
  std::uint64_t calls_refused = 0;  ///< For want of their function, or because it was closing.
  std::uint64_t calls_waiting = 0;  ///< Callers that `max_total_queued_bytes` holds back now.
};

/// What has come of dialling an address.
struct DialStatus {
  /// The steps of an attempt, in order.
  enum class Step : std::uint8_t { kResolve, kConnect, kGreet, kAuthenticate, kAdmit, kLinked };

  Step step = Step::kResolve;  ///< The one that failed, or that the first attempt has come to.
  std::string error{};         ///< Of the last attempt. Empty during the first, and while linked.
  std::string endpoint{};      ///< What the address resolved to.
  std::string peer{};          ///< The name of whoever is there, once it is known.
};

}  // namespace oxcart::rpc
