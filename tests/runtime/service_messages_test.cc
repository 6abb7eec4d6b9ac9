// The bytes of the built-in services' messages. They are those of wire version 1, and must stay.

#include "runtime/service_messages.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <variant>

#include "groups/agreement/messages.h"
#include "groups/sample_counter.h"
#include "inspect/messages.h"
#include "state/session_messages.h"
#include "topics/messages.h"

namespace oxcart::wire {
namespace {

using namespace std::chrono_literals;
using namespace std::string_literals;

constexpr Header kHeader{3, 9, 1};

std::string fixed64(char low) { return low + std::string(7, '\0'); }
std::string with_header(const std::string& rest) { return "\3" + fixed64(9) + "\1" + rest; }

// The last `optional_bytes` may be missing. Any other cut must be refused.
template <typename Message>
void expect_bytes(const Message& message, const std::string& bytes,
                  std::size_t optional_bytes = 0) {
  const Packet packet = write(message);
  EXPECT_EQ(packet.body, bytes);
  const Packet again = write(read<Message>(packet.payload()));
  EXPECT_EQ(again.body, bytes);
  EXPECT_EQ(again.schema, packet.schema);
  for (std::size_t size = 0; size < bytes.size() - optional_bytes; ++size) {
    const rpc::Payload cut{{}, std::string_view(bytes).substr(0, size), {}};
    EXPECT_THROW(read<Message>(cut), EncodeError) << size;
  }
}

TEST(GroupMessages, HaveTheirRecordedBytes) {
  expect_bytes(Watch{kHeader, {{3, "::1"}}}, with_header("\3\3::1"), 5);
  expect_bytes(Watch{kHeader, std::nullopt}, with_header(""));
  expect_bytes(Greet{kHeader}, with_header(""));
  expect_bytes(Dismiss{kHeader}, with_header(""));
  expect_bytes(Propose{kHeader, "k", Propose::kFunctionOp, "b", 300ns, {"schema", "xy"}},
               with_header("\1k\xff\1b\xac\2xy"), 2);
  expect_bytes(Hold{kHeader, 5}, with_header("\5"));
  expect_bytes(CountSamples{kHeader, "k", 4, {{0, 7}, {2, 8}}}, with_header("\1k\4\0\7\2\10"s), 4);
  expect_bytes(ReportShare{kHeader, "k", {4, 64, 32, 16, true, false}},
               with_header("\1k\4\x40\x20\x10\1\0"s));
  expect_bytes(Post{kHeader, "l", std::nullopt, "xy"}, with_header("\1l\0xy"s), 2);
  expect_bytes(Post{kHeader, "l", rpc::Error::remote("T", "m", "tb")},
               with_header("\1l\1\1\1T\1m\2tb"));
  expect_bytes(Recall{kHeader}, "\3" + fixed64(9));
}

TEST(GroupMessages, AVerdictIsATicketOrARefusal) {
  expect_bytes(Verdict{0, 5, {"schema", "xy"}}, "\0\5xy"s, 2);
  expect_bytes(Verdict{7, 5, {"schema", "xy"}}, "\x80\7\0\5xy"s, 2);
  expect_bytes(Verdict{.refusal = rpc::Error(rpc::ErrorKind::kBatch, "no")}, "\10\2no");
}

TEST(GroupMessages, AnErrorOfAnUnknownKindIsStillAnError) {
  const auto verdict = read<Verdict>({{}, "\x42\2no", {}});
  EXPECT_EQ(verdict.refusal.value().kind(), rpc::ErrorKind::kOther);
  EXPECT_STREQ(verdict.refusal->what(), "no");
}

TEST(GroupMessages, AProposalThatIsPastItsDeadlineWaitsForNobody) {
  const Packet packet = write(Propose{kHeader, "", 0, "", -1s, {}});
  EXPECT_EQ(read<Propose>(packet.payload()).max_wait, 0s);
}

TEST(TopicMessages, HaveTheirRecordedBytes) {
  const std::string version = fixed64(1) + fixed64(2) + fixed64(3);
  expect_bytes(Poll{"t", {1, 2, 3}}, "\1t" + version);
  expect_bytes(Fetch{"t", {1, 2, 3}, {{4}}}, "\1t" + version + fixed64(4), 8);
  expect_bytes(Fetch{"t", {1, 2, 3}, std::nullopt}, "\1t" + version);
  expect_bytes(Notice{{1, 2, 3}, {4, 5, 6}, "p"},
               version + fixed64(4) + fixed64(5) + fixed64(6) + "\1p");

  const std::string locator = fixed64(4) + fixed64(5) + fixed64(6);
  const std::string member = "\1t" + fixed64(7);
  expect_bytes(Notice{{1, 2, 3}, {4, 5, 6}, "p", {{1, 9}}}, version + locator + "\1p\1\11", 2);
  expect_bytes(Join{"t", 7, 8}, member + fixed64(8));
  expect_bytes(Route{"t", 7, {1, 2, 3}, 5ns, 8, 6, true, false},
               member + version + "\5" + fixed64(8) + "\6\1\0"s);
  expect_bytes(Source{}, "\0"s);
  expect_bytes(Source{Source::kRelay, "p", 8}, "\1\1p" + fixed64(8));
  expect_bytes(Source{Source::kOwnHost, "", 0, {1, 2, 3}, {4, 5, 6}}, "\2" + version + locator);
  expect_bytes(Have{"t", 7, {1, 2, 3}, {4, 5, 6}, 5ns}, member + version + locator + "\5");
  expect_bytes(Pieces{"t", {1, 2, 3}, 4, 6, 5ns}, "\1t" + version + fixed64(4) + "\6\5");
  expect_bytes(Piece{{1, 2, 3}, 7, 6}, version + "\7\6");
}

TEST(InspectorMessages, HaveTheirRecordedBytes) {
  expect_bytes(StartTrace{1, 2}, fixed64(1) + "\2");
  expect_bytes(ReadClock{1}, fixed64(1));
  expect_bytes(ReadClock::Reply{TimePoint(5ns), true}, fixed64(5) + "\1");
  expect_bytes(StopTrace{1}, fixed64(1));
  expect_bytes(StopTrace::Reply{true, TimePoint(5ns)}, "\1" + fixed64(5));
  expect_bytes(TakeRecords{1, 2}, fixed64(1) + "\2");
}

TEST(SessionMessages, HaveTheirRecordedBytes) {
  using Verb = SessionTrailer::Verb;
  expect_bytes(OpenSession{7, 300}, fixed64(7) + "\xac\2");
  expect_bytes(SessionTrailer{7, Verb::kCall, true}, fixed64(7) + "\0\1"s);
  expect_bytes(SessionTrailer{7, Verb::kReset}, fixed64(7) + "\1\0"s);
  expect_bytes(SessionTrailer{7, Verb::kClose}, fixed64(7) + "\2\0"s);
}

TEST(SessionMessages, ATrailerIsTakenOffTheEndUnlessItIsMalformed) {
  const std::string body = "mask" + fixed64(7) + "\1\0"s;
  rpc::Message message;
  message.body = body;
  const SessionTrailer trailer = SessionTrailer::take(message);
  EXPECT_EQ(trailer.session, 7U);
  EXPECT_EQ(trailer.verb, SessionTrailer::Verb::kReset);
  EXPECT_EQ(message.body, "mask");
  for (const std::string& malformed : {""s, fixed64(7) + "\1", fixed64(7) + "\3\0"s}) {
    message.body = malformed;
    EXPECT_THROW(SessionTrailer::take(message), EncodeError);
  }
}

TEST(ServiceTable, PicksARequestByItsVerbAndIgnoresLaterFields) {
  const std::string body = with_header("\5later");
  const rpc::Payload payload{{}, body, {}};
  EXPECT_EQ(std::get<Hold>(read_request<GroupRequest>("hold", payload)).ticket, 5);
  EXPECT_TRUE(std::holds_alternative<Greet>(read_request<GroupRequest>("greet", payload)));
  EXPECT_THAT([&] { read_request<GroupRequest>("dance\xff", payload); },
              testing::Throws<rpc::Error>(testing::AllOf(
                  testing::Property(&rpc::Error::kind, rpc::ErrorKind::kNoSuchFunction),
                  testing::Property(&rpc::Error::what, testing::HasSubstr("dance\\xff")))));
}

TEST(SampleCounter, SumsEachRanksHighestCountOfTheLatestRound) {
  SampleCounter counter(2);
  const auto count = [&](std::uint64_t round, std::uint64_t rank, std::int64_t samples) {
    return counter.answer(CountSamples{kHeader, "k", round, {{rank, samples}}}).value;
  };
  EXPECT_EQ(count(0, 0, 5), 5);
  EXPECT_EQ(count(0, 1, 2), 7);
  EXPECT_EQ(count(0, 0, 3), 7);
  EXPECT_EQ(count(1, 1, 1), 1);
  EXPECT_GT(count(0, 0, 1), 1'000'000);  // The round before was full.
  EXPECT_THROW(count(1, 2, 1), EncodeError);
}

}  // namespace
}  // namespace oxcart::wire
