#pragma once

#include <atomic>
#include <deque>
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
      echo(*request);
      return;
    }
    if (function.starts_with("discard")) request.reset();
    const std::scoped_lock lock(mutex_);
    last_function_ = function;
    if (request) held_.push_back(std::move(request));
    if (on_held) on_held();
  }

  void on_abandoned() override { ++abandonments; }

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

  std::function<void()> on_held;  ///< Set it before the node has links.
  std::atomic<int> abandonments{0};

 private:
  std::mutex mutex_;
  std::deque<std::unique_ptr<Request>> held_;
  std::string last_function_;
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
  std::string ask(std::string_view to, std::string_view body) {
    return std::string(call(to, "echo", text(body), kPatience).body);
  }

  const std::shared_ptr<Inbox> inbox;
};

/// Waits for a call that should fail.
inline Error failure_of(const Future& future) {
  if (!future.wait(Clock::now() + kPatience)) throw std::runtime_error("the call never ended");
  if (future.error() == nullptr) throw std::runtime_error("the call succeeded");
  return *future.error();
}

/// Waits for a call that should succeed.
inline Message& reply_to(const Future& future) {
  if (!future.wait(Clock::now() + kPatience)) throw std::runtime_error("the call never ended");
  return future.reply();
}

/// The parameter names a transport.
class OverEachTransport : public testing::TestWithParam<std::string> {
 protected:
  static NodeOptions options(std::string name, Limits limits = {}) {
    return {.name = std::move(name), .shared_memory = GetParam() == "shm", .limits = limits};
  }

  std::string any_address() {
    return GetParam() == "unix" ? "unix://" + folder_.file(std::to_string(++files_))
                                : "127.0.0.1:0";
  }

  void link(TestNode& dialler, TestNode& listener) {
    dialler.connect(listener.listen(any_address()));
    ASSERT_TRUE(eventually([&] {
      return dialler.is_linked_to(listener.name()) && listener.is_linked_to(dialler.name());
    }));
  }

 private:
  TemporaryFolder folder_;
  int files_ = 0;
};

#define INSTANTIATE_FOR_EACH_TRANSPORT(suite)                              \
  INSTANTIATE_TEST_SUITE_P(, suite, testing::Values("tcp", "unix", "shm"), \
                           [](const auto& test) { return test.param; })

}  // namespace oxcart::rpc
