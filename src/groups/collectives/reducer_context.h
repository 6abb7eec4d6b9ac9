#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "oxcart/backend.h"
#include "runtime/peer_context.h"
#include "runtime/promise.h"

namespace oxcart {

/// What a `Reducer` needs of its epoch. Any thread may use it.
class ReducerContext : public Communicator {
 public:
  virtual const PeerContext& peer_context() const = 0;

  /// A tree that cannot be encoded is replaced by the error, which is also returned.
  virtual std::optional<Promise::Outcome> send_outcome(std::span<const std::size_t> ranks,
                                                       std::string_view label,
                                                       const Promise::Outcome& outcome) = 0;
  /// Waits for what a member sends under `label`. Throws only if the epoch has ended.
  virtual Promise::Outcome await(std::string_view label) = 0;

  /// Takes this member's result of a reduction, to be handed over once all members hold theirs.
  virtual void hold(std::uint64_t ticket, Promise::Outcome outcome) = 0;
  /// Ends the epoch over an error of this member's.
  virtual void fail(rpc::Error error) = 0;
};

}  // namespace oxcart
