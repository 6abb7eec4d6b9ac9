#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "accumulator/gradient_sum.h"
#include "groups/epoch_handle.h"

namespace oxcart {

/// Where a member's model and optimizer have their state from.
enum class StateOrigin : std::uint8_t {
  kGroup,    ///< State sync, and the steps since. Its weights then vouch for the rest of it.
  kOutside,  ///< Its program, a checkpoint, or a step that failed half way.
};

/// Begins an epoch for an accumulator: the members say what state they have, and those who differ
/// from the source get its state. The source has the highest version, and is the oldest of those.
class StateSync {
 public:
  /// What a member says. It travels as these bytes.
  struct MemberState {
    std::int64_t version;
    std::int64_t samples;  ///< That it has gradients for.
    std::uint64_t parameter_digest;
    std::uint64_t state_digest;  ///< 0 for `StateOrigin::kGroup`.
  };

  struct Result {
    std::int64_t version;
    /// By rank, for the members whose gradients are of the source's weights. The rest drop theirs.
    std::map<std::size_t, std::int64_t> samples;
    std::optional<Tree> state{};  ///< For this member to load.
  };

  static MemberState member_state(detail::ArrayLearner& learner, Parameters parameters,
                                  std::int64_t version, std::int64_t samples, double loss_scale,
                                  StateOrigin origin);

  StateSync(std::shared_ptr<EpochHandle> epoch, std::string key, detail::ArrayLearner& learner,
            const MemberState& own);

  /// Sends or receives the state when it is time to. Nothing if that has not come by `until`.
  std::optional<Result> advance(rpc::TimePoint until, rpc::Interrupt interrupt);

 private:
  void compare(const std::vector<MemberState>& members);

  const std::shared_ptr<EpochHandle> epoch_;
  const std::string key_;
  detail::ArrayLearner& learner_;
  const TreeFuture member_states_;
  std::optional<Result> result_;
  std::optional<TreeFuture> state_;
};

}  // namespace oxcart
