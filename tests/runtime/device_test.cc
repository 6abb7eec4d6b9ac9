// Functions on a device whose work finishes when the test says so.

#include <array>
#include <atomic>
#include <future>

#include "../batching/fake_accelerator.h"
#include "../batching/trees.h"
#include "handlers.h"
#include "oxcart/peer.h"
#include "serving/batch_job.h"

namespace oxcart::test {
namespace {

using testing::HasSubstr;

class DeviceWorker : public testing::Test {
 public:
  DeviceWorker() {
    Untyped::define(server, {{"ping", make_handler([](const Tree&) { return number(0); }), {}}});
    client.connect(server.listen());
  }
  ~DeviceWorker() override { fake->allow(FakeAccelerator::kAll); }

  static PeerOptions named(std::string name) {
    PeerOptions options;
    options.name = std::move(name);
    options.timeout = std::chrono::seconds(20);
    return options;
  }

  // It negates full batches. `on_run` is given the device of each.
  void define(std::int64_t batch_size, const std::vector<ArrayDevice>& devices = {gpu(1)},
              std::size_t workers = 1, const std::function<void(ArrayDevice)>& on_run = {}) {
    FunctionOptions options;
    options.batch.emplace().max_size = batch_size;
    options.batch->max_wait = rpc::Duration::max();
    options.devices = devices;
    Handler negate = make_handler([device = fake.get(), on_run](const Tree& tree) {
      const auto& batch = std::get<Array>(tree.leaves.at(0));
      EXPECT_EQ(batch.device, device->current());
      if (on_run) on_run(batch.device);
      return leaf(device->negate(batch));
    });
    Untyped::define(server, {{"f", std::move(negate), std::move(options)}}, workers);
  }

  TreeFuture submit(std::int64_t start) {
    return Untyped::submit(client, "server", "f", arguments({leaf(counting_array({4}, start))}));
  }
  static testing::AssertionResult answers(const TreeFuture& future, std::int64_t start) {
    return same(future.result(),
                leaf(Array::of<std::int64_t>({-start, -start - 1, -start - 2, -start - 3}, {4})));
  }
  static std::string error_of(const TreeFuture& future) {
    return thrown<rpc::Error>([&] { future.result(); });
  }
  // Returns once all that either side sent before has arrived.
  void sync() { Untyped::call(client, "server", "ping", arguments({})); }

  InstalledFake fake;
  Peer server{named("server")};
  Peer client{named("client")};
};

TEST_F(DeviceWorker, RepliesFollowTheEventOfOneDownloadForTheBatch) {
  fake->allow(0);
  define(3);
  const std::vector futures{submit(0), submit(10), submit(20)};
  ASSERT_TRUE(fake->reaches_waits(1));
  sync();
  EXPECT_TRUE(std::ranges::none_of(futures, &TreeFuture::done));
  fake->allow(1);
  for (std::int64_t i = 0; i < 3; ++i) EXPECT_TRUE(answers(futures[i], 10 * i));
  EXPECT_EQ(fake->counts().uploads, 1);
  EXPECT_EQ(fake->counts().downloads, 1);
}

TEST_F(DeviceWorker, AWorkerIsOneBatchAheadOfItsDeviceAndNeverTwo) {
  fake->allow(0);
  define(1);
  const std::vector futures{submit(0), submit(1), submit(2), submit(3), submit(4)};
  for (int finished = 0; finished < 4; ++finished) {
    ASSERT_TRUE(fake->reaches_downloads(finished + 2));
    sync();
    EXPECT_EQ(fake->counts().uploads, finished + 2);
    EXPECT_FALSE(futures[finished].done());
    fake->allow(finished + 1);
    EXPECT_TRUE(answers(futures[finished], finished));
  }
  fake->allow(5);
  EXPECT_TRUE(answers(futures[4], 4));
}

TEST_F(DeviceWorker, OneThreadSendsAllTheRepliesOfAWorker) {
  define(1);
  for (std::int64_t i = 0; i < 5; ++i) EXPECT_TRUE(answers(submit(i), i));
  EXPECT_EQ(fake->counts().waiting_threads, 1);
}

TEST_F(DeviceWorker, EachWorkerHasItsOwnDevice) {
  EXPECT_THAT(thrown<std::invalid_argument>([&] { define(1, {gpu(2)}); }), HasSubstr("cuda:2"));
  EXPECT_THAT(thrown<std::invalid_argument>([&] { define(1, {gpu(0), gpu(1)}, 3); }),
              HasSubstr("one for each worker"));
  // Each handler waits for the other device's, and a device that runs twice throws.
  const auto running = std::make_shared<std::array<std::promise<void>, 2>>();
  define(1, {gpu(0), gpu(1)}, 2, [running](ArrayDevice device) {
    running->at(device.index()).set_value();
    EXPECT_EQ(running->at(1 - device.index()).get_future().wait_for(std::chrono::seconds(20)),
              std::future_status::ready);
  });
  const std::vector futures{submit(0), submit(1)};
  EXPECT_TRUE(answers(futures[0], 0));
  EXPECT_TRUE(answers(futures[1], 1));
}

TEST_F(DeviceWorker, ADeviceFailureFailsTheCallsOfItsBatch) {
  define(2);
  fake->fail_uploads(true);
  for (const TreeFuture& future : {submit(0), submit(1)}) {
    EXPECT_THAT(error_of(future), HasSubstr("out of memory"));
  }
  fake->fail_uploads(false);
  fake->fail_waits(true);
  for (const TreeFuture& future : {submit(0), submit(1)}) {
    EXPECT_THAT(error_of(future), HasSubstr("fell off the bus"));
  }
  fake->fail_waits(false);
  for (const TreeFuture& future : {submit(5), submit(5)}) EXPECT_TRUE(answers(future, 5));
}

TEST_F(DeviceWorker, ADownloadThatCannotStartEndsItsRun) {
  FunctionOptions options;
  options.batch.emplace();
  options.devices = {gpu(1)};
  // The runs that failed, and those that succeeded.
  const auto outcomes = std::make_shared<std::array<std::atomic<int>, 2>>();
  Handler echo = [outcomes](std::unique_ptr<Invocation> job, StartLock /*start_lock*/) {
    dynamic_cast<BatchJob&>(*job).before_answering(
        [outcomes](bool succeeded) { ++outcomes->at(succeeded ? 1 : 0); });
    job->reply(job->take_arguments());
  };
  Untyped::define(server, {{"f", std::move(echo), std::move(options)}});
  fake->fail_downloads(true);
  EXPECT_THAT(error_of(submit(0)), HasSubstr("no pinned memory"));
  EXPECT_EQ(outcomes->at(0), 1);
  EXPECT_EQ(outcomes->at(1), 0);
}

TEST_F(DeviceWorker, DrainingWaitsForABatchOnTheDevice) {
  fake->allow(0);
  define(2);
  const TreeFuture future = submit(1);
  sync();
  // Only the drain can start this batch, which is not full.
  const std::jthread closer([this] { server.close(std::chrono::seconds(20)); });
  ASSERT_TRUE(fake->reaches_waits(1));
  fake->allow(1);
  EXPECT_TRUE(answers(future, 1));
}

TEST_F(DeviceWorker, ClosingFailsTheCallsOfABatchOnTheDevice) {
  fake->allow(0);
  define(1);
  const TreeFuture future = submit(1);
  ASSERT_TRUE(fake->reaches_waits(1));
  const std::jthread closer([this] { server.close(); });
  try {
    future.result();
    ADD_FAILURE() << "the call succeeded";
  } catch (const rpc::Error& error) {
    EXPECT_EQ(error.kind(), rpc::ErrorKind::kPeerLost);
    EXPECT_TRUE(error.may_have_run());
  }
  fake->allow(1);
}

}  // namespace
}  // namespace oxcart::test
