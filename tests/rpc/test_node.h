#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "oxcart/rpc/node.h"
#include "support.h"

namespace oxcart::rpc {

inline Payload text(std::string_view body) { return {{}, body, {}}; }

inline void echo(Request& request) {
  const Message& message = request.message();
  std::vector<std::string_view> blocks;
  blocks.reserve(message.blocks.size());
  for (const Block& block : message.blocks) blocks.push_back(view(block));
  request.reply({*message.schema, message.body, blocks});
}

/// Answers "echo" at once, throws for "throw", and holds every other request for the test.
class Inbox final : public Service {
 public:
  void on_request(std::string_view function, std::unique_ptr<Request> request) override {
    if (function == "throw") throw std::runtime_error("the service broke");
    if (function == "echo") {
      if (on_echo) on_echo(*request);
      echo(*request);
      return;
    }
    if (function.starts_with("discard")) request.reset();
    const std::scoped_lock lock(mutex_);
    last_function_ = function;
    if (request) held_.push_back(std::move(request));
    if (on_held) on_held();
  }

  void on_abandoned(std::size_t count) override { abandonments += static_cast<int>(count); }
  void on_resumed() override { ++resumptions; }
  void on_departed(const void* caller_key) override { last_departed = caller_key; }
  void on_life_ended(CallerLife caller) override {
    Service::on_life_ended(caller);
    const std::scoped_lock lock(mutex_);
    ended_lives_.push_back(caller);
  }

  /// Null when none is held.
  std::unique_ptr<Request> try_take() {
    const std::scoped_lock lock(mutex_);
    if (held_.empty()) return nullptr;
    std::unique_ptr<Request> request = std::move(held_.front());
    held_.pop_front();
    return request;
  }

  std::unique_ptr<Request> take() {
    std::unique_ptr<Request> request;
    if (!eventually([&] { return (request = try_take()) != nullptr; })) {
      throw std::runtime_error("no request came");
    }
    return request;
  }

  std::string last_function() {
    const std::scoped_lock lock(mutex_);
    return last_function_;
  }

  std::vector<CallerLife> ended_lives() {
    const std::scoped_lock lock(mutex_);
    return ended_lives_;
  }

  // Set these two before the node has links.
  std::function<void()> on_held;
  std::function<void(Request&)> on_echo;
  std::atomic<int> abandonments{0};
  std::atomic<int> resumptions{0};
  std::atomic<const void*> last_departed{nullptr};

 private:
  std::mutex mutex_;
  std::deque<std::unique_ptr<Request>> held_;
  std::string last_function_;
  std::vector<CallerLife> ended_lives_;
};

class TestNode : public Node {
 public:
  explicit TestNode(NodeOptions options, std::shared_ptr<Inbox> service = std::make_shared<Inbox>())
      : Node(std::move(options), service), inbox(std::move(service)) {}
  TestNode(const TestNode&) = delete;
  TestNode& operator=(const TestNode&) = delete;
  ~TestNode() {
    stop();
    // A held request keeps its service alive.
    while (inbox->try_take()) {
    }
  }

  void stop() { close(Error(ErrorKind::kOther, "the test closed it")); }
  bool is_linked_to(const std::string& peer) const { return stats().links.contains(peer); }
  /// Whether the peer's first frame has come too, so that calls go out under the agreed limits.
  bool has_heard_from(const std::string& peer) const {
    const NodeStats now = stats();
    return now.links.contains(peer) && now.links.at(peer).traffic.bytes_received > 0;
  }
  std::string ask(std::string_view to, std::string_view body) {
    return std::string(call(to, "echo", text(body), kLongTimeout).body);
  }

  const std::shared_ptr<Inbox> inbox;
};

/// Waits for a call that should fail.
inline Error failure_of(const Future& future) {
  if (!future.wait(Clock::now() + kLongTimeout)) throw std::runtime_error("the call never ended");
  if (future.error() == nullptr) throw std::runtime_error("the call succeeded");
  return *future.error();
}

/// Waits for a call that should succeed.
inline Message& reply_to(const Future& future) {
  if (!future.wait(Clock::now() + kLongTimeout)) throw std::runtime_error("the call never ended");
  return future.reply();
}

/// Waits until a call that finds no link gives `reason` in its timeout.
inline bool times_out_saying(TestNode& node, std::string_view reason,
                             std::string_view to = "nobody") {
  return eventually([&] {
    const Error error = failure_of(node.submit(to, "echo", {}, 5ms));
    return error.kind() == ErrorKind::kTimeout && !error.may_have_run() &&
           std::string_view(error.what()).find(reason) != std::string_view::npos;
  });
}

/// Keeps what nodes log, a line each, after its level. It must outlive them.
class Log {
 public:
  LogSink sink() {
    return [this](LogLevel level, std::string_view message) {
      const std::scoped_lock lock(mutex_);
      constexpr std::array kLevels{"info: ", "warning: ", "error: "};
      text_.append(kLevels.at(static_cast<std::size_t>(level))).append(message) += '\n';
    };
  }

  std::string text() const {
    const std::scoped_lock lock(mutex_);
    return text_;
  }

  testing::AssertionResult comes_to_say(std::string_view part) const {
    if (eventually([&] { return text().find(part) != std::string::npos; })) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "the log has only:\n" << text();
  }

 private:
  mutable std::mutex mutex_;
  std::string text_;
};

/// The parameter names a transport, and ends in "_token" if the peers have one.
class OverEachTransport : public testing::TestWithParam<std::string> {
 protected:
  static std::string_view transport() {
    return std::string_view(GetParam()).substr(0, GetParam().find('_'));
  }
  static bool has_token() { return GetParam().ends_with("_token"); }

  static NodeOptions options(std::string name, Limits limits = {}, LogSink log = {}) {
    return {.name = std::move(name),
            .shared_memory = transport() == "shm",
            .token = std::string(has_token() ? kToken : ""),
            .limits = limits,
            .log = std::move(log)};
  }

  std::string any_address() {
    return transport() == "unix" ? "unix://" + folder_.file(std::to_string(++files_))
                                 : "127.0.0.1:0";
  }

  /// Returns the listener's address.
  std::string link(TestNode& dialler, TestNode& listener) {
    std::string address = listener.listen(any_address());
    dialler.connect(address);
    EXPECT_TRUE(eventually([&] {
      return dialler.has_heard_from(listener.name()) && listener.has_heard_from(dialler.name());
    }));
    return address;
  }

 private:
  TemporaryFolder folder_;
  int files_ = 0;
};

#define INSTANTIATE_FOR(suite, ...)                               \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values(__VA_ARGS__), \
                           [](const auto& test) { return test.param; })
#define INSTANTIATE_FOR_EACH_TRANSPORT(suite) INSTANTIATE_FOR(suite, "tcp", "unix", "shm")
#define INSTANTIATE_WITH_AND_WITHOUT_TOKEN(suite) \
  INSTANTIATE_FOR(suite, "tcp", "unix", "shm", "tcp_token", "unix_token", "shm_token")

}  // namespace oxcart::rpc
