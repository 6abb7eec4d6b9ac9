#include "protocol/dial_pace.h"

#include <gtest/gtest.h>

namespace oxcart::rpc {
namespace {

using namespace std::chrono_literals;

Duration wait_after_refusal(DialPace& pace, Duration took) {
  pace.on_refused(took);
  return pace.next_wait(false);
}

TEST(DialPace, QuickRefusalsAreRetriedTwiceASecond) {
  DialPace pace;
  for (const Duration expected : {200ms, 300ms, 450ms, 500ms, 500ms}) {
    EXPECT_EQ(wait_after_refusal(pace, 5ms), expected);
  }
}

TEST(DialPace, ASlowRefusalLengthensOnlyTheNextWait) {
  DialPace pace;
  EXPECT_EQ(wait_after_refusal(pace, 300ms), 3s);
  EXPECT_EQ(wait_after_refusal(pace, 1min), 10s);
  EXPECT_EQ(wait_after_refusal(pace, 5ms), 500ms);
}

TEST(DialPace, ALinkEndsTheRestAfterASlowRefusal) {
  DialPace pace;
  pace.on_refused(1min);
  pace.on_link_lost(/*may_resume=*/false, /*lasted=*/10ms);
  EXPECT_EQ(pace.next_wait(false), 500ms);
}

}  // namespace
}  // namespace oxcart::rpc
