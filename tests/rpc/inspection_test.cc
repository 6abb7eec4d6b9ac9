#include <gmock/gmock.h>

#include <mutex>
#include <string>
#include <vector>

#include "protocol/dial_progress.h"
#include "test_node.h"

namespace oxcart::rpc {
namespace {

using Step = DialStatus::Step;
using testing::ElementsAre;
using testing::FieldsAre;

class Witness final : public CallObserver {
 public:
  struct Seen {
    std::uint64_t id;
    std::string peer;
    std::string function;
    bool has_failed;
  };

  void on_ended(const EndedCall& call) override {
    const std::scoped_lock lock(mutex_);
    seen_.push_back({call.id, std::string(call.peer), std::string(call.function), !!call.error});
  }

  std::vector<Seen> seen() {
    const std::scoped_lock lock(mutex_);
    return seen_;
  }

 private:
  std::mutex mutex_;
  std::vector<Seen> seen_;
};

class Inspection : public OverEachTransport {};
INSTANTIATE_FOR_EACH_TRANSPORT(Inspection);

TEST_P(Inspection, AnObserverLearnsTheServersIdOfACallThatWaitedUnderAGlob) {
  TestNode server(options("server"));
  TestNode client(options("client"));
  const auto witness = std::make_shared<Witness>();
  client.observe_calls(witness);
  const Future future = client.submit("ser*", "hold", {}, kLongTimeout);
  link(client, server);
  const std::unique_ptr<Request> request = server.inbox->take();
  client.submit("server", "oxcart/own", {}, kLongTimeout).cancel();
  client.observe_calls(nullptr);
  client.ask("server", "unseen");

  request->drop();
  failure_of(future);
  EXPECT_THAT(witness->seen(), ElementsAre(FieldsAre(request->id(), "server", "hold", true)));
}

TEST_P(Inspection, TheStatusOfAnAddressFollowsItsPeer) {
  TestNode server(options("server"));
  TestNode client(options("client"));
  EXPECT_THROW(client.dial_status("127.0.0.1:1"), std::invalid_argument);
  const std::string address = link(client, server);
  EXPECT_THAT(client.dial_status(address), FieldsAre(Step::kLinked, "", address, "server"));
  server.stop();
  EXPECT_TRUE(eventually([&] { return !client.dial_status(address).error.empty(); }));
}

TEST(DialProgress, ReportsTheEndpointThatCameFurthestOnceTheAttemptIsOver) {
  DialProgress progress;
  progress.connect_to("first");
  progress.on_connected();
  progress.fail(Step::kAuthenticate, "wrong token");
  progress.connect_to("second");
  EXPECT_THAT(progress.status(), FieldsAre(Step::kConnect, "", "second", ""));
  progress.fail("refused");
  progress.conclude();
  progress.connect_to("first");
  EXPECT_THAT(progress.status(), FieldsAre(Step::kAuthenticate, "wrong token", "first", ""));
}

}  // namespace
}  // namespace oxcart::rpc
