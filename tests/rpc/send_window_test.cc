#include "protocol/send_window.h"

#include <deque>

#include "protocol/frame.h"
#include "support.h"

namespace oxcart::rpc {
namespace {

/// A sender that always has more, and a reader that takes its pieces in turn.
class Path {
 public:
  explicit Path(Duration round_trip) : round_trip_(round_trip) {}

  struct Result {
    double share_of_rate;
    Duration delay;  ///< Of the last piece.
  };

  Result run(double bytes_per_second) {
    constexpr int kPieces = 8000;
    const auto per_piece = std::chrono::duration_cast<Duration>(
        std::chrono::duration<double>(kMaxContentBytes / bytes_per_second));
    const TimePoint start = now_;
    for (int i = 0; i < kPieces; ++i) {
      while (acks_.size() * kMaxContentBytes < window_.bytes()) {
        last_ack_ = std::max(last_ack_ + per_piece, now_ + round_trip_);
        acks_.push_back(last_ack_);
        window_.on_sent(acknowledged_ + acks_.size() * kMaxContentBytes,
                        acks_.size() * kMaxContentBytes, now_);
      }
      now_ = acks_.front();
      acks_.pop_front();
      window_.on_acknowledged(acknowledged_ += kMaxContentBytes, now_);
    }
    return {in_seconds(kPieces * per_piece) / in_seconds(now_ - start), last_ack_ - now_};
  }

 private:
  const Duration round_trip_;
  SendWindow window_;
  TimePoint now_;
  TimePoint last_ack_;
  std::deque<TimePoint> acks_;
  std::uint64_t acknowledged_ = 0;
};

TEST(SendWindows, KeepTheQueueShortWhenTheReaderSlowsDown) {
  Path path(100us);
  for (const double rate : {3e9, 3e8, 3e9}) {
    const auto [share, delay] = path.run(rate);
    EXPECT_GT(share, 0.99);
    EXPECT_LT(delay, 8ms);
  }
}

TEST(SendWindows, GrowToFillALongPath) {
  Path path(40ms);
  path.run(1e9);
  EXPECT_GT(path.run(1e9).share_of_rate, 0.99);
}

}  // namespace
}  // namespace oxcart::rpc
