#pragma once

#include <cstdint>
#include <string>

namespace oxcart::rpc {

/// On a link, the smaller of the two ends' values holds.
struct Limits {
  std::uint64_t max_message_bytes = std::uint64_t{16} << 30;
  /// Unanswered calls to one function over one link. A larger call is let through alone.
  std::uint64_t max_queued_bytes = std::uint64_t{256} << 20;
  /// The arena of one direction of a link. Past it, blocks stream through the ring.
  std::uint64_t max_shared_bytes = std::uint64_t{1} << 30;
};

struct NodeOptions {
  std::string name;           ///< Empty asks for a random one.
  bool shared_memory = true;  ///< Move links within one host to shared memory.
  bool insecure = false;      ///< Allow listening beyond loopback.
  Limits limits;
};

}  // namespace oxcart::rpc
