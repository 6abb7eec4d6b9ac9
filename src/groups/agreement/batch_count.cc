#include "groups/agreement/batch_count.h"

#include <algorithm>

namespace oxcart {

void put_share_report(std::string& out, const ShareReport& report) {
  put_count(out, report.round);
  for (const std::int64_t count : {report.batch_size, report.held, report.share}) {
    put_count(out, count);
  }
  put(out, report.is_steady);
  put(out, report.is_retry);
}

ShareReport take_share_report(ByteReader& in) {
  const auto count = [&in] { return static_cast<std::int64_t>(in.take_count()); };
  const auto flag = [&in] { return in.take<std::uint8_t>() != 0; };
  return {in.take_count(), count(), count(), count(), flag(), flag()};
}

bool BatchCount::take(std::size_t rank, const ShareReport& report) {
  if (report.round < round_) return true;
  if (report.round > round_) {
    round_ = report.round;
    is_closed_ = false;
    for (Holding& member : members_) {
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
  // A member that only passes cannot overfill the batch, so it need not wait for shares to come.
  const bool looks_ahead = report.held > 0 || report.share > 0;
  std::int64_t missing = report.batch_size;
  for (const Holding& member : members_) {
    missing -= std::min(missing, member.held);
    const std::int64_t share = member.share.value_or(report.share);
    if (looks_ahead && member.goes_on && (member.is_steady || share == report.share)) {
      missing -= std::min(missing, share);
    }
  }
  return missing == 0;
}

}  // namespace oxcart
