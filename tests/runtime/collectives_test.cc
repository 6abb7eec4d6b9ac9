// Topics and groups, as a C++ program uses them.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <future>
#include <memory>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "groups.h"
#include "groups/membership/view.h"
#include "runtime/service_messages.h"
#include "serving/function_table.h"
#include "topics/snapshot.h"

namespace oxcart {
namespace {

using namespace std::chrono_literals;

using test::soon;

Tree filled(double value) { return {{}, {Array::of(std::vector(10'000, value))}}; }

double first_of(const Tree& tree) {
  return std::get<Array>(tree.leaves.at(0)).elements<double>().front();
}

class Collectives : public test::WithBroker {};

TEST_F(Collectives, ASubscriberGetsTheNewestValue) {
  const Subscription subscription = add_peer().subscribe("broker", "weights");
  broker.publish("weights", filled(1));
  broker.publish("weights", filled(2));
  EXPECT_EQ(first_of(subscription.wait(1, soon()).tree), 2);
}

// Bytes of this wire version, which later releases must still read.
constexpr std::string_view kStatus(
    "\1g"
    "\1a"
    "\7\0\0\0\0\0\0\0"
    "\2"
    "\3"
    "\11\0\0\0\0\0\0\0"
    "\1"
    "\1"
    "\1a"
    "\7\0\0\0\0\0\0\0"
    "\1",
    35);

TEST(MemberStatus, HasItsRecordedBytes) {
  EXPECT_EQ(wire::write(MemberStatus{"g", {"a", 7}, 2, {3, 9, {{"a", 7}}, true}, true}).body,
            kStatus);
  EXPECT_EQ(wire::write(wire::read<MemberStatus>(rpc::Payload{{}, kStatus, {}})).body, kStatus);
}

std::string mutated(std::string bytes, std::mt19937& random) {
  for (std::size_t edits = random() % 4; edits > 0; --edits) {
    bytes[random() % bytes.size()] = static_cast<char>(random());
  }
  bytes.resize(random() % 2 == 0 ? bytes.size() : random() % bytes.size());
  return bytes;
}

struct Score {
  double best = 0;
  std::vector<std::string> by;
  OXCART_FIELDS(best, by)
};

TEST_F(Collectives, GroupsAndTopicsCarryAProgramsOwnTypes) {
  std::vector<Group> groups = found({{}, {}});
  const auto fold = [](Score all, const Score& next) {
    all.best = std::max(all.best, next.best);
    all.by.push_back(next.by.at(0));
    return all;
  };
  const auto both = [&]() -> Future<Score> {
    const Score first{1, {"a"}};
    const Score second{2, {"b"}};
    groups[0].all_reduce(first, fold);
    co_return co_await groups[1].all_reduce(second, fold);
  };
  broker.publish("score", both().result());

  const Subscription subscription = peers[0].subscribe("broker", "score");
  EXPECT_EQ(subscription.wait<Score>(0, 30s).tree.best, 2);
  EXPECT_THAT(subscription.latest<Score>()->tree.by, testing::ElementsAre("a", "b"));
  EXPECT_THROW(subscription.latest<int>(), EncodeError);
}

TEST_F(Collectives, NonsenseForAReservedFunctionHarmsNoGroup) {
  std::vector<Group> groups = found({{}, {}});
  rpc::Node stranger({}, std::make_shared<FunctionTable>());
  stranger.connect(address);
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  for (int turn = 0; turn < 500; ++turn) {
    const std::string body = mutated(std::string(kStatus), random);
    for (const char* function : {"attend/broker", "ask/broker", "poll/topics", "fetch/topics",
                                 "join/topics", "route/topics", "have/topics", "pieces/topics"}) {
      stranger.submit("broker", std::string("oxcart/") + function, {{}, body, {}}, 5ms);
    }
    for (const char* verb :
         {"watch", "propose", "hold", "count", "share", "dismiss", "post", "recall"}) {
      stranger.submit(peers[0].name(), "oxcart/" + std::string(verb) + "/group 'group'",
                      {{}, body, {}}, 5ms);
    }
    stranger.call("broker", "oxcart/greet/broker", {}, 30s);
  }
  const Future<> other = groups[1].all_reduce(filled(2));
  EXPECT_EQ(first_of(groups[0].all_reduce(filled(1)).result()), 3);
}

TEST(Snapshot, ThatIsCorruptIsRefusedOrLiesWithinItsFile) {
  const std::array<std::string_view, 2> blocks{"first", "second"};
  const std::string whole(Snapshot::of({"schema", "body", blocks})->bytes());
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  int refused = 0;
  for (int turn = 0; turn < 2000; ++turn) {
    const std::string bytes = mutated(whole, random) + '\0';
    try {
      for (const rpc::Block& block : Snapshot::from_bytes(bytes)->message().blocks) {
        EXPECT_NE(bytes.find(std::string_view(block.data.get(), block.size)), std::string::npos);
      }
    } catch (const EncodeError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 0);
}

// Reduces nothing, once it may.
class Stalling final : public Backend {
 public:
  explicit Stalling(std::shared_future<void> go) : go_(std::move(go)) {}
  bool reduce(const Array& /*flat*/, ReduceOp /*op*/) override {
    if (go_.valid()) go_.wait();
    return true;
  }

 private:
  std::shared_future<void> go_;
};

GroupSetup stalling_until(const std::shared_future<void>& go) {
  return {.make_backend = [go](const auto&) { return std::make_unique<Stalling>(go); }};
}

// Two members hold the result, and wait to hear that the third does too.
class InDoubt : public Collectives {
 protected:
  InDoubt() {
    for (Group& group : groups) results.push_back(group.all_reduce(filled(1)));
    EXPECT_FALSE(results[0].wait(rpc::Clock::now() + 1s));
  }
  void TearDown() override { go.set_value(); }

  std::promise<void> go;
  std::vector<Group> groups =
      found({stalling_until({}), stalling_until({}), stalling_until(go.get_future())});
  std::vector<Future<>> results;
};

TEST_F(InDoubt, SurvivorsThatAllHoldAResultGetIt) {
  groups[2].leave();
  for (const std::size_t rank : {0, 1}) EXPECT_EQ(first_of(results[rank].result()), 1);
}

TEST_F(InDoubt, NobodyGetsAResultThatASurvivorLacks) {
  groups[0].leave();
  for (const std::size_t rank : {1, 2}) {
    EXPECT_THAT([&] { results[rank].result(); },
                testing::Throws<rpc::Error>(
                    testing::Property(&rpc::Error::kind, rpc::ErrorKind::kGroupChanged)));
  }
}

TEST_F(Collectives, AFoldThatHangsIsLeftBehind) {
  std::vector<Group> groups = found({{}, {}}, {.timeout = 1s});
  std::promise<void> go;
  const auto hang = [until = go.get_future().share()](int, int) { return until.wait(), 0; };
  const Future<int> other = groups[1].all_reduce(1, hang);
  for (const Future<int>& result : {groups[0].all_reduce(1, hang), other}) {
    EXPECT_THAT([&] { result.result(); },
                testing::ThrowsMessage<rpc::Error>(testing::HasSubstr("did not return in time")));
  }
  groups[1].all_reduce(2, std::multiplies());
  EXPECT_EQ(groups[0].all_reduce(3, std::multiplies()).result(), 6);
  go.set_value();
}

}  // namespace
}  // namespace oxcart
