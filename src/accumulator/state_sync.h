#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "groups/epoch_handle.h"
#include "oxcart/accumulator.h"

namespace oxcart {

/// Begins an epoch for an accumulator: the members say what state they have, and those who differ
/// from the source get its state. The source has the highest version, and is the oldest of those.
class StateSync {
 public:
  /// What a member says. It travels as these bytes.
  struct MemberState {
    std::int64_t version;
    std::int64_t samples;  ///< That it has gradients for.
    std::uint64_t parameter_digest;
    std::uint64_t state_digest;  ///< 0 unless its state is from outside the group.
  };

  struct Result {
    std::int64_t version;
    /// By rank, for the members whose gradients are of the source's weights. The rest drop theirs.
    std::map<std::size_t, std::int64_t> samples;
    std::optional<Tree> state{};  ///< For this member to load.
  };

  StateSync(std::shared_ptr<EpochHandle> epoch, std::string key, Learner& learner,
            std::int64_t version, std::int64_t samples, double loss_scale, bool is_new);

  /// Sends or receives the state when it is time to. Nothing if that has not come by `until`.
  std::optional<Result> advance(rpc::TimePoint until, rpc::Interrupt interrupt);

 private:
  void compare(const std::vector<MemberState>& standings);

  const std::shared_ptr<EpochHandle> epoch_;
  const std::string key_;
  Learner& learner_;
  const TreeFuture standings_;
  std::optional<Result> result_;
  std::optional<TreeFuture> state_;
};

}  // namespace oxcart
