#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

#include "oxcart/rpc/clock.h"

namespace oxcart::rpc {

struct Limits {
  static constexpr Duration kShortestDeadAfter = std::chrono::milliseconds(10);

  // On a link, the smaller of the two ends' values holds for these four.
  std::uint64_t max_message_bytes = std::uint64_t{16} << 30;
  /// Unanswered calls to one function over one link. A larger call is let through alone.
  std::uint64_t max_queued_bytes = std::uint64_t{256} << 20;
  /// The arena of one direction of a link. Past it, blocks stream through the ring.
  std::uint64_t max_shared_bytes = std::uint64_t{1} << 30;
  /// A peer that is silent for this long is lost.
  Duration dead_after = std::chrono::seconds(10);

  /// Links to other peers.
  std::uint64_t max_connections = 8192;
  /// Accepted connections that have yet to authenticate. One more displaces the oldest.
  std::uint64_t max_handshakes = 1024;
  /// What a connection may take, in time and in bytes read, to become a link.
  Duration handshake_timeout = std::chrono::seconds(10);
  std::uint64_t max_handshake_bytes = 16 << 10;

  /// Unanswered calls from all peers together. Past it, callers wait.
  std::uint64_t max_total_queued_bytes = std::uint64_t{512} << 20;
};

enum class LogLevel : std::uint8_t {
  kInfo,
  kWarning,  ///< A link has failed, or a stranger was turned away.
  kError,    ///< What will not mend itself: being turned away, or an error that reached nobody.
};

/// Any thread may call it, one that reads links too, so it must neither block nor use the node.
using LogSink = std::function<void(LogLevel level, std::string_view message)>;

/// See `Node::add_functions`.
struct ListedFunction {
  std::string name;
  /// If it waits for this many calls before it serves any, `max_total_queued_bytes` lets them in.
  std::uint32_t min_calls = 1;
  /// It also lets in a call for each worker, since those that run may wait for each other.
  std::uint32_t workers = 1;
};

struct NodeOptions {
  std::string name{};         ///< Empty asks for a random one.
  bool shared_memory = true;  ///< Move links within one host to shared memory.
  /// A secret of 16 bytes or more that every peer must share, or empty for none.
  std::string token{};
  bool insecure = false;  ///< Without a token, admit other users and hosts.
  bool spin = true;       ///< A waiting thread may spin briefly before it sleeps.
  Limits limits{};
  LogSink log{};  ///< Without one, nothing is logged.
  /// The node's service has only the functions that are given to `Node::add_functions`.
  bool lists_functions = false;
  /// How many threads read at once when several links have input. With 0 it is as many as the load
  /// needs, up to half of the cores. Unless it is 1, the `Service` must be safe for threads.
  std::size_t readers = 1;
};

}  // namespace oxcart::rpc
