#include "runtime/error_log.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

namespace oxcart {
namespace {

TEST(ErrorLog, LogsEachTypeOnceAPeriodAndThenSaysWhatItLeftOut) {
  std::vector<std::string> messages;
  ErrorLog log("peer", [&](rpc::LogLevel, std::string_view text) { messages.emplace_back(text); });
  const rpc::TimePoint start = rpc::Clock::now();
  const auto fail = [&](const char* type, rpc::Duration after) {
    log.log_late("f", "caller", rpc::Error::remote(type, "why", {}), start + after);
  };

  fail("KeyError", {});
  fail("OSError", {});
  fail("KeyError", {});
  fail("KeyError", ErrorLog::kPeriod - rpc::Duration(1));
  fail("KeyError", ErrorLog::kPeriod);
  log.stop_logging_late();
  fail("ValueError", ErrorLog::kPeriod);

  const std::string late = "peer: 'f' failed after its caller 'caller' had given up";
  EXPECT_THAT(messages, testing::ElementsAre(
                            late + ": KeyError: why", late + ": OSError: why",
                            late + " (2 earlier such errors were not logged): KeyError: why"));
}

}  // namespace
}  // namespace oxcart
