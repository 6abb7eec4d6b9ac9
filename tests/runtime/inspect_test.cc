#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <string>
#include <vector>

#include "inspect/recorder.h"
#include "inspect/text.h"
#include "inspect/timeline.h"
#include "oxcart/stats.h"
#include "oxcart/trace.h"
#include "runtime/peer_context.h"

namespace oxcart::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;
using testing::Pair;
using testing::ThrowsMessage;

constexpr rpc::TimePoint kStart(1h);

TEST(Timing, ABucketHoldsItsBoundAndIsNarrow) {
  for (rpc::Duration sample = 1us; sample < 9000s; sample += sample / 37) {
    Timing timing;
    timing.add(sample);
    const rpc::Duration bound = timing.histogram().at(0).first;
    ASSERT_GE(bound, sample);
    ASSERT_LT(bound, sample * 1.15);
    timing.add(bound);
    ASSERT_THAT(timing.histogram(), ElementsAre(Pair(bound, 2U)));
  }
}

TEST(Timing, TakesTheExtremes) {
  Timing timing;
  EXPECT_EQ(timing.percentile(50), 0s);
  for (const rpc::Duration sample : {-1h, 0h, 1000h}) timing.add(sample);
  EXPECT_THAT(timing.histogram(), ElementsAre(Pair(1us, 2U), Pair(1000h, 1U)));
  EXPECT_EQ(timing.percentile(100), 1000h);
}

TEST(Timing, APercentileIsNeverTooLowNorAboveTheLongest) {
  Timing timing;
  for (int i = 1; i <= 99; ++i) timing.add(i * 1ms);
  EXPECT_EQ(timing.percentile(0), 1ms);
  EXPECT_EQ(timing.percentile(50), 50ms);
  EXPECT_EQ(timing.percentile(51), 56ms);
  EXPECT_EQ(timing.percentile(99), 99ms);
}

TEST(Text, KeepsUtf8AndEscapesTheRest) {
  EXPECT_EQ(as_text("aé漢😀"), "aé漢😀");
  EXPECT_EQ(as_text("\x80 \xff \xe6\xbc"), R"(\x80 \xff \xe6\xbc)");
  // Too long a form, a surrogate, and one past the last character.
  EXPECT_EQ(as_text("\xc0\xaf\xed\xa0\x80\xf4\x90\x80\x80"),
            R"(\xc0\xaf\xed\xa0\x80\xf4\x90\x80\x80)");
  EXPECT_EQ(as_json("\"\n\xff"), R"("\"\u000a\\xff")");
}

TEST(Recorder, KeepsTheNewestRecordsWithinItsBound) {
  constexpr std::size_t kBytes = 64 << 10;
  constexpr std::uint64_t kJobs = 20'000;
  Recorder recorder;
  recorder.start(kBytes);
  for (std::uint64_t job = 1; job <= kJobs; ++job) recorder.add_phase(job, Phase::kOver, nullptr);
  EXPECT_TRUE(recorder.stop());
  recorder.add_phase(kJobs + 1, Phase::kOver, nullptr);

  std::string all;
  for (std::string more; !(more = recorder.take(1)).empty();) all += more;
  EXPECT_LE(all.size(), kBytes);
  EXPECT_GT(all.size(), kBytes / 2);
  const std::vector<PhaseRecord> phases = Records::parse(all).phases;
  EXPECT_EQ(phases.back().job, kJobs);
  EXPECT_EQ(phases.front().job, kJobs + 1 - phases.size());
}

// The call takes 100 µs. By the server's clock, which is `ahead`, it arrives 10 µs into those.
std::vector<Recording> one_call(rpc::Duration ahead) {
  const rpc::TimePoint start = kStart + ahead;
  return {{"client",
           to_bytes(CallRecord{7, kStart, kStart + 100us, "f", "server", {}}),
           {},
           kStart + 1s},
          {"server",
           to_bytes(JobRecord{1, start + 20us, "f", "idle", {{7, start + 10us, 1, "client"}}}) +
               to_bytes(PhaseRecord{1, start + 30us, Phase::kHandler, {}}) +
               to_bytes(PhaseRecord{1, start + 70us, Phase::kReply, {}}) +
               to_bytes(PhaseRecord{1, start + 80us, Phase::kOver, {}}),
           ahead, start + 1s}};
}

TEST(Timeline, PutsAllPeersOnTheTracersClock) {
  const std::string json = to_trace_json(one_call(0s));
  EXPECT_THAT(json, ContainsRegex(R"("name":"handler"[^}]*"ts":30.000,"dur":40.000)"));
  EXPECT_EQ(to_trace_json(one_call(-50min)), json);
  EXPECT_EQ(to_trace_json(one_call(24h)), json);
}

TEST(Timeline, PassesOverUnknownRecordsAndRefusesBrokenOnes) {
  std::vector<Recording> recordings = one_call(0s);
  const std::string json = to_trace_json(recordings);
  recordings[1].records += "\x7f\x03new";
  EXPECT_EQ(to_trace_json(recordings), json);
  recordings[1].records.pop_back();
  EXPECT_THROW(to_trace_json(recordings), EncodeError);
}

TEST(Trace, RecordsOnlyBetweenItsStartAndItsFinish) {
  Peer server;
  Peer client;
  client.connect(server.listen());
  const auto call = [&](std::string_view function) {
    EXPECT_THROW(PeerContext::of(client).node->call(server.name(), function, {}, 20s), rpc::Error);
  };
  {
    const Trace abandoned(client, {.others = {server.name()}});
  }
  call("before");
  Trace trace(client, {.others = {server.name()}});
  call("odd\xff");
  EXPECT_THAT(trace.finish(), AllOf(HasSubstr(R"("function":"odd\\xff")"), HasSubstr(server.name()),
                                    Not(HasSubstr("before"))));
  EXPECT_THAT([&] { trace.finish(); }, ThrowsMessage<std::invalid_argument>(HasSubstr("already")));
}

TEST(Trace, OutlivesItsPeer) {
  auto peer = std::make_unique<Peer>();
  Trace trace(*peer);
  peer.reset();
  EXPECT_THAT([&] { trace.finish(); }, ThrowsMessage<rpc::Error>(HasSubstr("is closed")));
}

TEST(Inspector, FailsMalformedRequestsAndCarriesOn) {
  Peer peer;
  const auto ask = [&](std::string_view verb) {
    PeerContext::of(peer).node->call(peer.name(), ServiceRouter::function(verb, "inspector"),
                                     {{}, "x", {}}, 20s);
  };
  for (const char* verb : {"trace", "clock", "stop", "take", "dance"}) {
    EXPECT_THROW(ask(verb), rpc::Error) << verb;
  }
  EXPECT_NO_THROW(ask("stats"));
}

}  // namespace
}  // namespace oxcart::test
