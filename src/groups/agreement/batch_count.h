#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "oxcart/tree/detail/bytes.h"

namespace oxcart {

/// What a member of an accumulator says at each step.
struct ShareReport {
  std::uint64_t round = 0;
  std::int64_t batch_size = 0;
  std::int64_t held = 0;   ///< All its samples for that round.
  std::int64_t share = 0;  ///< Those that its last step brought.
  bool is_steady = false;  ///< The step before brought as many.
  bool is_retry = false;   ///< The round before was not applied, so all still hold their samples.
};

void put_share_report(std::string& out, const ShareReport& report);
ShareReport take_share_report(ByteReader& in);

/// Says when the members of an accumulator are to stop adding to a batch. Every member's next step
/// joins a round, so a member that was told to go on counts as one share to come, if that share can
/// be foreseen. When the forecast is too high, the round finds itself short and is tried again.
class BatchCount {
 public:
  explicit BatchCount(std::size_t members) : members_(members) {}

  /// Returns whether that member is to join the round.
  bool take(std::size_t rank, const ShareReport& report);

 private:
  struct Holding {
    std::int64_t held = 0;
    std::optional<std::int64_t> share{};
    bool is_steady = false;
    bool goes_on = true;
  };

  bool will_fill(const ShareReport& report) const;

  std::vector<Holding> members_;
  std::uint64_t round_ = 0;
  bool is_closed_ = false;
};

}  // namespace oxcart
