#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

#include "oxcart/rpc/message.h"
#include "oxcart/tree/buffer.h"

namespace oxcart {

/// The memory behind a tensor from `Peer::allocate`. It is the owner of its `Buffer`.
struct Allocation {
  enum class State : std::uint8_t { kOwned, kGiven, kSent };

  static Buffer buffer_for(rpc::Block block, std::string to);
  /// Null for any other buffer.
  static Allocation* of(const Buffer& buffer);

  /// A forked child has a copy, which no link of its own can hand over.
  bool is_inherited() const { return process != getpid(); }

  const rpc::Block block;
  const std::string to;
  const pid_t process = getpid();
  std::atomic<State> state{State::kOwned};
};

}  // namespace oxcart
