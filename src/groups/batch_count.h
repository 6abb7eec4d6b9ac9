#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "groups/agreement/messages.h"

namespace oxcart {

/// Decides when the members of an accumulator stop adding to a batch and join its round.
///
/// A member that was told to go on will bring one more share before it joins. That share is counted
/// in advance if its size can be foreseen. If the forecast was too high, the round has too few
/// samples, and is tried again.
class BatchCount {
 public:
  explicit BatchCount(std::size_t members) : members_(members) {}

  /// Returns whether that member is to join the round.
  bool take(std::size_t rank, const ShareReport& report);

 private:
  struct MemberCount {
    std::int64_t held = 0;
    std::optional<std::int64_t> share{};
    bool is_steady = false;
    bool goes_on = true;
  };

  bool will_fill(const ShareReport& report) const;

  std::vector<MemberCount> members_;
  std::uint64_t round_ = 0;
  bool is_closed_ = false;
};

}  // namespace oxcart
