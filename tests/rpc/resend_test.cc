// Calls that are sent again: through a glob, with retries, and to supervised peers.

#include <algorithm>
#include <array>
#include <optional>

#include "test_node.h"

namespace oxcart::rpc {
namespace {

class Resends : public OverEachTransport {
 protected:
  void link_both() {
    for (TestNode* replica : {&*first, &*second}) link(client, *replica);
  }

  /// The next request at either replica, and which one has it.
  std::pair<std::unique_ptr<Request>, std::optional<TestNode>*> take_any() {
    std::pair<std::unique_ptr<Request>, std::optional<TestNode>*> found;
    const bool came = eventually([&] {
      for (std::optional<TestNode>* replica : {&first, &second}) {
        if (*replica && !found.first) found = {(*replica)->inbox->try_take(), replica};
      }
      return found.first != nullptr;
    });
    if (!came) throw std::runtime_error("no request came");
    return found;
  }

  Future submit(std::string_view to, std::uint32_t retries = 0, const Payload& payload = {}) {
    return client.submit(to, "f", payload, kLongTimeout, nullptr, 0, retries);
  }

  const Error refusal{ErrorKind::kOverloaded, "no room"};
  std::optional<TestNode> first{options("model-0")};
  std::optional<TestNode> second{options("model-1")};
  TestNode client{options("client")};
};
INSTANTIATE_FOR(Resends, "tcp", "shm");

TEST_P(Resends, ARefusedCallTriesEachMatchOnceWithItsBytesAsTheyWere) {
  link_both();
  std::string block = noise(700'000, 1);
  const std::array<std::string_view, 1> blocks{block};
  const Future call = submit("model-*", 5, {"schema", "body", blocks});
  block.assign(block.size(), 'x');

  const auto [one, at_one] = take_any();
  EXPECT_TRUE(one->may_move());
  one->message().blocks.at(0).data.get()[0] ^= 1;
  one->fail(refusal);
  const auto [other, at_other] = take_any();
  EXPECT_NE(at_one, at_other);
  EXPECT_EQ(*other->message().schema, "schema");
  EXPECT_EQ(other->message().body, "body");
  EXPECT_TRUE(view(other->message().blocks.at(0)) == noise(700'000, 1));
  other->fail(refusal);
  EXPECT_EQ(failure_of(call).kind(), ErrorKind::kOverloaded);
  EXPECT_FALSE(failure_of(call).may_have_run());
}

TEST_P(Resends, ABlockingCallMovesWithTheBlocksThatItLent) {
  link_both();
  const std::jthread servers([&] {
    take_any().first->fail(refusal);
    echo(*take_any().first);
  });
  const std::string block = noise(700'000, 2);
  const std::array<std::string_view, 1> blocks{block};
  EXPECT_TRUE(view(client.call("model-*", "f", {{}, {}, blocks}, kLongTimeout).blocks.at(0)) ==
              block);
}

TEST_P(Resends, ARetriedGiftIsAsItWasGiven) {
  link(client, *first);
  const std::jthread server([&] {
    const auto spoiled = first->inbox->take();
    spoiled->message().blocks.at(0).data.get()[0] = 'x';
    spoiled->fail({ErrorKind::kPeerLost, "it was closed", true});
    echo(*first->inbox->take());
  });
  const Block gift = client.allocate("model-0", 100'000);
  std::fill_n(gift.data.get(), gift.size, 'a');
  const std::array blocks{view(gift)};
  const std::array owners{gift.data};
  const Message reply =
      client.call("model-0", "f", {{}, {}, blocks, nullptr, owners}, kLongTimeout, nullptr, 0, 1);
  EXPECT_TRUE(view(reply.blocks.at(0)) == std::string(gift.size, 'a'));
}

TEST_P(Resends, ACallThatIsToldToMoveGoesRoundUntilItIsAnswered) {
  link_both();
  const Future call = submit("model-*");
  const void* last = nullptr;
  for (int turn = 0; turn < 5; ++turn) {
    const auto [request, at] = take_any();
    EXPECT_NE(std::exchange(last, at), at);
    request->fail({ErrorKind::kMoved, "try another"});
  }
  take_any().first->reply(text("done"));
  EXPECT_EQ(reply_to(call).body, "done");
}

TEST_P(Resends, ACallByNameStaysWhereItIs) {
  link_both();
  for (const std::uint32_t retries : {0, 3}) {
    const Future call = submit("model-0", retries);
    const auto request = first->inbox->take();
    EXPECT_FALSE(request->may_move());
    request->fail(refusal);
    EXPECT_EQ(failure_of(call).kind(), ErrorKind::kOverloaded);
  }
}

TEST_P(Resends, OnlyRetriesRepeatACallThatMayHaveRun) {
  link_both();
  const Error lost(ErrorKind::kPeerLost, "it was closed", true);
  for (const std::uint32_t retries : {0, 2}) {
    const Future call = submit("model-*", retries);
    take_any().first->fail({ErrorKind::kPeerLost, "it is closing"});  // This one is free.
    for (std::uint32_t attempt = 0; attempt <= retries; ++attempt) take_any().first->fail(lost);
    EXPECT_EQ(failure_of(call).kind(), ErrorKind::kPeerLost);
    EXPECT_TRUE(failure_of(call).may_have_run());
  }
  const Future call = submit("model-*", 2);
  take_any().first->fail(Error::remote("KeyError", "mine", ""));
  EXPECT_EQ(failure_of(call).type_name(), "KeyError");
}

TEST_P(Resends, ARetryWaitsForTheNextPeerOfThatNameAndCanBeCancelled) {
  link(client, *first);
  const Future kept = submit("model-0", 1, text("kept"));
  const Future cancelled = submit("model-0", 1);
  std::array held{first->inbox->take(), first->inbox->take()};
  first->stop();
  ASSERT_TRUE(eventually([&] { return client.stats().calls["f"].lost == 2; }));
  EXPECT_TRUE(cancelled.cancel());
  EXPECT_EQ(failure_of(cancelled).kind(), ErrorKind::kCancelled);
  EXPECT_TRUE(failure_of(cancelled).may_have_run());

  held = {};
  link(client, first.emplace(options("model-0")));
  echo(*first->inbox->take());
  EXPECT_EQ(reply_to(kept).body, "kept");
}

TEST_P(Resends, AStreamMovesOnlyUntilItsFirstItem) {
  link_both();
  const ItemReader reader = client.stream("model-*", "f", {}, kLongTimeout, nullptr, 0, 3);
  take_any().first->fail(refusal);
  const auto [request, at] = take_any();
  request->send_item(text("item"));
  request->fail({ErrorKind::kPeerLost, "it was closed", true});
  reader.wait();
  EXPECT_EQ(reader.take().value().body, "item");
  EXPECT_EQ(failure_of(reader.call()).kind(), ErrorKind::kPeerLost);
}

TEST_P(Resends, EveryCallEndsThoughTheCallerClosesWhileTheyMove) {
  for (std::optional<TestNode>* replica : {&first, &second}) {
    const auto inbox = std::make_shared<Inbox>();
    inbox->on_echo = [](Request& request) { request.fail({ErrorKind::kMoved, "try another"}); };
    replica->emplace(options((*replica)->name()), inbox);
  }
  link_both();
  std::vector<Future> calls;
  calls.reserve(200);
  for (int i = 0; i < 200; ++i) calls.push_back(client.submit("model-*", "echo", {}, kLongTimeout));
  const std::jthread canceller([&] {
    for (std::size_t i = 0; i < calls.size(); i += 2) calls[i].cancel();
  });
  client.stop();
  for (const Future& call : calls) EXPECT_EQ(failure_of(call).kind(), ErrorKind::kCancelled);
}

TEST_P(Resends, ASupervisedGroupHasOnlyItsReplicasAndEndsWithItsReason) {
  const std::vector<std::string> replicas{"model-0"};
  client.supervise("model-*", replicas, true);
  client.supervise("model-1", std::vector<std::string>{"model-1"}, false);
  client.report_start("model-0", first->listen(any_address()));
  client.report_start("model-1", second->listen(any_address()));
  EXPECT_EQ(client.ask("model-1", "up"), "up");
  EXPECT_EQ(client.members("model-*", 1, kLongTimeout), replicas);
  EXPECT_EQ(client.ask("model-*", "up"), "up");

  const Future running = submit("model-*");
  const auto request = first->inbox->take();
  EXPECT_EQ(client.report_exit("model-0", "it crashed"), 1U);
  EXPECT_STREQ(failure_of(running).what(), "the call to 'f' on 'model-0' was lost: it crashed");
  EXPECT_TRUE(times_out_saying(client, "it crashed", "model-*"));

  const Future waiting = submit("model-*");
  client.report_end("model-*", {ErrorKind::kPeerLost, "for good"});
  EXPECT_EQ(failure_of(waiting).kind(), ErrorKind::kPeerLost);
  EXPECT_FALSE(failure_of(waiting).may_have_run());
  EXPECT_THROW(submit("model-*"), Error);
  EXPECT_EQ(client.ask("model-1", "still"), "still");
}

}  // namespace
}  // namespace oxcart::rpc
