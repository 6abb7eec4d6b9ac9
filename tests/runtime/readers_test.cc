// Functions whose calls come in on several threads at once, as a peer's do on many cores.

#include <atomic>
#include <deque>
#include <latch>
#include <numeric>
#include <thread>

#include "../batching/trees.h"
#include "handlers.h"
#include "serving/batched_function.h"
#include "serving/function_table.h"
#include "serving/make_function.h"
#include "typed_peers.h"

namespace oxcart::test {
namespace {

// Runs a hook on each thread that is about to decode a call.
class WatchedFunction final : public BatchedFunction {
 public:
  WatchedFunction(Definition definition, const FunctionHost& host, std::function<void()> hook)
      : BatchedFunction(std::move(definition), host), hook_(std::move(hook)) {}

  void accept(Arrival call) override {
    hook_();
    BatchedFunction::accept(std::move(call));
  }

 private:
  const std::function<void()> hook_;
};

class SeveralReaders : public testing::Test {
 protected:
  static constexpr int kReaders = 4;

  SeveralReaders() {
    define("ping", [](const Tree&) { return number(0); }, {});
    const std::string address = node->listen("127.0.0.1:0");
    for (int i = 0; i <= kReaders; ++i) {
      callers.emplace_back(PeerOptions{.timeout = kLongEnough}).connect(address);
      callers.back().call("server", "ping");
    }
  }
  void TearDown() override { stop(); }

  void stop() {
    const Error reason(ErrorKind::kOther, "the test is over");
    for (const auto& pool : table->stop(reason)) pool->join(rpc::kNever);
    node->close(reason);
  }

  void define(std::string name, std::function<Tree(Tree)> handler, FunctionOptions options) {
    const auto pool = std::make_shared<WorkerPool>(node, PoolOptions{.is_actor = true});
    const FunctionHost host{peer_options, pool, table->recorder(), log};
    table->add({make_function(
                   {std::move(name), make_handler(std::move(handler)), std::move(options)}, host)},
               pool);
  }

  static FunctionOptions in_batches(std::function<void()> before_decoding) {
    FunctionOptions options;
    options.batch = {.max_size = 16};
    options.signature.parameters = {{.name = "x"}};
    options.make_function = [hook = std::move(before_decoding)](Definition definition,
                                                                const FunctionHost& host) {
      return std::make_shared<WatchedFunction>(std::move(definition), host, hook);
    };
    return options;
  }

  /// Nothing is read while `submit` runs, so the next pass finds input on all its links.
  void in_one_pass(const std::function<void()>& submit) {
    define("hold", first_argument, in_batches([this] {
             is_held.count_down();
             has_submitted.wait();
           }));
    const Future<Tree> held = callers.back().submit("server", "hold", counting_array({1}));
    is_held.wait();
    submit();
    has_submitted.count_down();
    held.result();
  }

  /// Slows the readers down until two have been here at once.
  void meet() {
    if (++inside > 1) have_met = true;
    if (!have_met) std::this_thread::sleep_for(std::chrono::milliseconds(10));
    --inside;
  }

  static Tree first_argument(const Tree& arguments) { return leaf(array_at(arguments)); }

  std::latch is_held{1};
  std::latch has_submitted{1};
  std::atomic<int> inside{0};
  std::atomic<bool> have_met{false};
  const PeerOptions peer_options;
  const std::shared_ptr<ErrorLog> log = std::make_shared<ErrorLog>("server", nullptr);
  const std::shared_ptr<FunctionTable> table = std::make_shared<FunctionTable>();
  const std::shared_ptr<rpc::Node> node =
      std::make_shared<rpc::Node>(rpc::NodeOptions{.name = "server", .readers = kReaders}, table);
  std::deque<Peer> callers;
};

TEST_F(SeveralReaders, DecodeAtOnceAndKeepEachCallersOrder) {
  constexpr std::int64_t kCalls = 80;
  std::vector<std::vector<std::int64_t>> started(kReaders);
  const auto note = [&started](const Tree& arguments) {
    for (const std::int64_t value : array_at(arguments).to_vector<std::int64_t>()) {
      started[value / kCalls].push_back(value % kCalls);
    }
    return first_argument(arguments);
  };
  define("f", note, in_batches([this] { meet(); }));

  std::vector<TreeFuture> calls;
  in_one_pass([&] {
    for (std::int64_t value = 0; value < kReaders * kCalls; ++value) {
      // There are more structures than a binder remembers, so its cache keeps changing.
      const Fields extra{{"k" + std::to_string(value), number(0)}};
      calls.push_back(Untyped::submit(callers[value / kCalls], "server", "f",
                                      arguments({leaf(counting_array({1}, value))}, extra)));
    }
  });
  for (std::int64_t value = 0; const TreeFuture& call : calls) {
    EXPECT_THAT(array_at(call.result()).to_vector<std::int64_t>(), testing::ElementsAre(value++));
  }
  stop();
  std::vector<std::int64_t> in_order(kCalls);
  std::iota(in_order.begin(), in_order.end(), 0);
  EXPECT_THAT(started, testing::Each(in_order));
  EXPECT_TRUE(have_met);
}

TEST_F(SeveralReaders, LoseNoCallToAFunctionThatIsRemovedMeanwhile) {
  std::latch is_decoding(1);
  define("f", first_argument, in_batches([&is_decoding] {
           is_decoding.count_down();
           std::this_thread::sleep_for(std::chrono::milliseconds(20));  // A head start.
         }));
  const Future<Array> call = callers[0].submit<Array>("server", "f", counting_array({1}, 7));
  is_decoding.wait();
  table->remove("f");
  EXPECT_THAT(call.result().to_vector<std::int64_t>(), testing::ElementsAre(7));
}

TEST_F(SeveralReaders, ServeSessions) {
  FunctionOptions options = in_batches([this] { meet(); });
  options.state = State{counting_array({1})};
  // The state comes first. Each call gets the value of the one before it.
  const auto swap = [](const Tree& arguments) {
    return list({leaf(array_at(arguments, 1)), leaf(array_at(arguments, 0))}, NodeKind::kTuple);
  };
  define("f", swap, std::move(options));
  std::vector<Session> sessions;
  sessions.reserve(kReaders);
  for (int i = 0; i < kReaders; ++i) sessions.push_back(callers[i].open("server", "f"));

  constexpr std::int64_t kCalls = 50;
  std::vector<Future<Array>> calls;
  in_one_pass([&] {
    for (std::int64_t value = 0; value < kReaders * kCalls; ++value) {
      calls.push_back(sessions[value / kCalls].submit<Array>(counting_array({1}, value)));
    }
  });
  for (std::int64_t value = 0; value < kReaders * kCalls; ++value) {
    EXPECT_THAT(calls[value].result().to_vector<std::int64_t>(),
                testing::ElementsAre(value % kCalls == 0 ? 0 : value - 1));
  }
  EXPECT_TRUE(have_met);
}

}  // namespace
}  // namespace oxcart::test
