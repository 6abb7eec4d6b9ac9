// Discovery and globs, between real nodes that all know one hub.

#include <list>

#include "protocol/credit.h"
#include "test_node.h"

namespace oxcart::rpc {
namespace {

class Neighbours : public OverEachTransport {
 protected:
  enum class Listens : bool { kNo, kYes };

  TestNode& join(const std::string& name, Listens listens) {
    TestNode& node = nodes_.emplace_back(options(name));
    if (listens == Listens::kYes) node.listen(any_address());
    node.connect(address_);
    return node;
  }

  TestNode hub{options("hub")};

 private:
  const std::string address_ = hub.listen(any_address());
  std::list<TestNode> nodes_;
};
INSTANTIATE_FOR(Neighbours, "tcp", "unix", "shm", "shm_token");

TEST_P(Neighbours, FindANameThatComesLaterAndThenNeedNoHub) {
  TestNode& a = join("a", Listens::kNo);
  const Future early = a.submit("b", "echo", text("early"), kLongTimeout);
  EXPECT_TRUE(times_out_saying(a, "no neighbour knows of it, of 1 asked", "b"));
  TestNode& b = join("b", Listens::kYes);
  EXPECT_EQ(reply_to(early).body, "early");
  EXPECT_EQ(a.stats().links.at("b").transport, transport());
  hub.stop();
  EXPECT_EQ(a.ask("b", "x") + b.ask("a", "y"), "xy");
}

TEST_P(Neighbours, HaveAnOutboundOnlyPeerDialItsCaller) {
  join("outbound", Listens::kNo);
  EXPECT_EQ(join("caller", Listens::kYes).ask("outbound", "x"), "x");
}

TEST_P(Neighbours, SayWhenNeitherEndListens) {
  join("b", Listens::kNo);
  EXPECT_TRUE(times_out_saying(join("a", Listens::kNo), "'hub' knows 'b', but no address", "b"));
}

TEST_P(Neighbours, PassOnTheAdvertisedAddress) {
  const TemporaryFolder folder;
  const std::string nowhere = "unix://" + folder.file("nowhere");
  join("b", Listens::kNo).listen(any_address(), nowhere);
  EXPECT_TRUE(times_out_saying(join("a", Listens::kNo), "'b' was found at " + nowhere, "b"));
}

TEST_P(Neighbours, FindARestartedPeerAtItsNewAddress) {
  TestNode& a = join("a", Listens::kNo);
  TestNode& old = join("b", Listens::kYes);
  ASSERT_EQ(a.ask("b", "x"), "x");
  old.stop();
  ASSERT_TRUE(eventually([&] { return !a.is_linked_to("b"); }));
  join("b", Listens::kYes);
  EXPECT_EQ(a.ask("b", "y"), "y");
}

TEST_P(Neighbours, ThatSeekEachOtherAtOnceLoseNoCall) {
  std::vector<TestNode*> peers;
  for (const char* name : {"a", "b", "c", "d"}) peers.push_back(&join(name, Listens::kYes));
  std::vector<Future> futures;
  for (TestNode* from : peers) {
    for (const TestNode* to : peers) {
      futures.push_back(from->submit(to->name(), "echo", text("x"), kLongTimeout));
    }
  }
  for (const Future& future : futures) EXPECT_EQ(reply_to(future).body, "x");
}

TEST_P(Neighbours, SpreadAGlobOverItsLiveMatches) {
  TestNode& caller = join("model-caller", Listens::kNo);
  TestNode& other = join("other", Listens::kYes);
  std::vector<TestNode*> replicas;
  for (const char* name : {"model-0", "model-1", "model-2"}) {
    replicas.push_back(&join(name, Listens::kYes));
  }
  ASSERT_EQ(caller.ask("model-*", "x"), "x");
  for (; !replicas.empty(); replicas.pop_back()) {
    for (const TestNode* replica : replicas) {
      ASSERT_TRUE(eventually([&] { return caller.has_heard_from(replica->name()); }));
    }
    for (std::size_t i = 0; i < 4 * replicas.size(); ++i) {
      caller.submit("model-*", "hold", {}, kLongTimeout);
    }
    std::vector<std::unique_ptr<Request>> requests;
    for (TestNode* replica : replicas) {
      for (int i = 0; i < 4; ++i) requests.push_back(replica->inbox->take());
    }
    for (const auto& request : requests) request->reply({});
    // The answer to this one reports that the replica is idle.
    for (const TestNode* replica : replicas) caller.ask(replica->name(), "");
    replicas.back()->stop();
    ASSERT_TRUE(eventually([&] { return !caller.is_linked_to(replicas.back()->name()); }));
  }
  EXPECT_FALSE(caller.is_linked_to(other.name()));
  EXPECT_TRUE(times_out_saying(caller, "waiting for a link to 'model-*'", "model-*"));
}

TEST_P(Neighbours, ListTheMembersOfAGlobAsTheyComeAndGo) {
  using Names = std::vector<std::string>;
  TestNode& caller = join("model-caller", Listens::kNo);
  join("other", Listens::kYes);
  EXPECT_EQ(caller.members("model-*", 0, 0s), Names());
  TestNode& last = join("model-1", Listens::kYes);
  TestNode& first = join("model-0", Listens::kYes);
  EXPECT_EQ(caller.members("model-*", 2, kLongTimeout), (Names{"model-0", "model-1"}));
  first.drain(Clock::now());
  EXPECT_TRUE(eventually([&] { return caller.members("model-*", 0, 0s) == Names{"model-1"}; }));
  last.stop();
  EXPECT_TRUE(eventually([&] { return caller.members("model-*", 0, 0s).empty(); }));
  EXPECT_FALSE(caller.is_linked_to("other"));
}

TEST_P(Neighbours, CancelCallsWhileTheyAreHandedFromAGlobToItsMatch) {
  constexpr int kCalls = 1000;
  TestNode& caller = join("caller", Listens::kNo);
  std::vector<Future> futures;
  futures.reserve(kCalls);
  for (int i = 0; i < kCalls; ++i) {
    futures.push_back(caller.submit("model-?", "hold", text(std::to_string(i)), kLongTimeout));
  }
  TestNode& replica = join("model-0", Listens::kYes);
  std::unique_ptr<Request> request = replica.inbox->take();
  // This chases the I/O thread, which moves the calls in the same order.
  for (const Future& future : futures) EXPECT_TRUE(future.cancel());
  for (const Future& future : futures) EXPECT_EQ(failure_of(future).kind(), ErrorKind::kCancelled);

  ASSERT_EQ(caller.ask("model-0", "x"), "x");
  for (int previous = -1; request; request = replica.inbox->try_take()) {
    const int call = std::stoi(std::string(request->message().body));
    EXPECT_GT(call, std::exchange(previous, call));
    EXPECT_TRUE(failure_of(futures.at(call)).may_have_run());
    EXPECT_FALSE(request->wanted(request->arrival()));
  }
  EXPECT_TRUE(eventually([&] { return caller.stats().links.at("model-0").calls_in_flight == 0; }));
}

TEST_P(Neighbours, HoldAGlobToFlowControlOnceItHasAMatch) {
  constexpr int kWindow = 8;
  TestNode caller(options("caller", {.max_queued_bytes = kWindow * Credit::kCallOverhead}));
  std::atomic<int> submitted = 0;
  std::jthread flood([&] {
    thrown<Error>([&] {
      for (; submitted < 100 * kWindow; ++submitted)
        caller.submit("model-*", "hold", {}, kLongTimeout);
    });
  });
  EXPECT_TRUE(eventually([&] { return submitted == kWindow; }));
  TestNode replica(options("model-0"));
  link(caller, replica);
  std::unique_ptr<Request> first = replica.inbox->take();
  std::this_thread::sleep_for(200ms);
  EXPECT_EQ(submitted, kWindow);
  first.reset();
  EXPECT_TRUE(eventually([&] { return submitted == kWindow + 1; }));
  caller.stop();
}

TEST_P(Neighbours, LeaveADrainingReplicaOutOfAGlob) {
  TestNode& caller = join("caller", Listens::kNo);
  TestNode& leaving = join("model-0", Listens::kYes);
  const Future accepted = caller.submit("model-*", "hold", {}, kLongTimeout);
  const std::unique_ptr<Request> request = leaving.inbox->take();
  leaving.drain(Clock::now());
  EXPECT_TRUE(times_out_saying(caller, "waiting for a link to 'model-*'", "model-*"));
  join("model-1", Listens::kYes);
  for (int i = 0; i < 20; ++i) EXPECT_EQ(caller.ask("model-*", "x"), "x");
  EXPECT_EQ(leaving.ask("model-0", "own"), "own");
  request->reply(text("finished"));
  EXPECT_EQ(reply_to(accepted).body, "finished");
}

}  // namespace
}  // namespace oxcart::rpc
