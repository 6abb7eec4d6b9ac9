#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "groups/collectives/buckets.h"
#include "oxcart/group.h"
#include "runtime/promise.h"

namespace oxcart {

/// One member's part in one all-reduce.
struct Reduction {
  /// These two capture `tree`, and throw `BatchError` if it cannot be reduced.
  static std::shared_ptr<Reduction> of(std::string key, const Tree& tree, ReduceOp op,
                                       BufferPool* pool = nullptr);
  /// The members' `outline`s must be alike.
  static std::shared_ptr<Reduction> of(std::string key, const Tree& tree, detail::Fold fold,
                                       Tree outline = {{}, {Value{}}});

  std::string key;
  std::optional<ReduceOp> op;  ///< With it come `buckets`, and without it `input` and `fold`.
  Tree outline;
  std::optional<Buckets> buckets{};
  Tree input{};
  detail::Fold fold{};
  // In an extended epoch, a reduction with an `op` may have a `fold` too, which must not hang. Its
  // result replaces `input`.

  /// If it says no to the merged outline, no data moves, and that outline is the result.
  std::function<bool(const Tree&)> is_wanted{};

  rpc::TimePoint deadline = rpc::kNever;  ///< For all members to have called.
  std::shared_ptr<Promise> promise = std::make_shared<Promise>();
};

/// A copy on the CPU that owns its memory.
Tree capture(const Tree& tree);

}  // namespace oxcart
