#include "groups/batch_count.h"

#include <algorithm>

namespace oxcart {

bool BatchCount::take(std::size_t rank, const ShareReport& report) {
  if (report.round < round_) return true;
  if (report.round > round_) {
    round_ = report.round;
    is_closed_ = false;
    for (MemberCount& member : members_) {
      member.goes_on = !report.is_retry;  // On a retry, each is about to ask again.
      if (!report.is_retry) member.held = 0;
    }
  }
  members_[rank] = {report.held, report.share, report.is_steady, false};
  is_closed_ = is_closed_ || will_fill(report);
  members_[rank].goes_on = !is_closed_;
  return is_closed_;
}

bool BatchCount::will_fill(const ShareReport& report) const {
  // A member with no samples cannot overfill the batch, so the shares to come need not stop it.
  const bool looks_ahead = report.held > 0 || report.share > 0;
  std::int64_t missing = report.batch_size;
  for (const MemberCount& member : members_) {
    missing -= std::min(missing, member.held);
    const std::int64_t share = member.share.value_or(report.share);
    if (looks_ahead && member.goes_on && (member.is_steady || share == report.share)) {
      missing -= std::min(missing, share);
    }
  }
  return missing == 0;
}

}  // namespace oxcart
