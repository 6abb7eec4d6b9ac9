#pragma once

#include <c10/core/Storage.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <string>
#include <utility>

#include "oxcart/rpc/message.h"

namespace oxcart {

/// The memory behind a tensor from `Peer::allocate`. It is the context of that tensor's storage.
struct Allocation {
  enum class State : std::uint8_t { kOwned, kGiven, kSent };

  static c10::Storage storage_for(rpc::Block block, std::string to);
  /// Null for any other storage.
  static Allocation* of(const c10::Storage& storage);

  /// A forked child has a copy, which no link of its own can hand over.
  bool is_inherited() const { return process != getpid(); }

  const rpc::Block block;
  const std::string to;
  const pid_t process = getpid();
  std::atomic<State> state{State::kOwned};
};

}  // namespace oxcart
