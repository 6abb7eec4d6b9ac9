#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>

#include "oxcart/peer.h"

// What the tests of the typed API share.

namespace oxcart::test {

inline constexpr auto kLongEnough = std::chrono::seconds(30);

/// Passes items from any thread to the test's.
template <typename T>
class Channel {
 public:
  void put(T item) {
    const std::scoped_lock lock(mutex_);
    items_.push_back(std::move(item));
    arrived_.notify_one();
  }

  T take() {
    std::unique_lock lock(mutex_);
    if (!arrived_.wait_for(lock, kLongEnough, [this] { return !items_.empty(); })) {
      throw std::logic_error("nothing came");
    }
    T item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

 private:
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<T> items_;
};

template <typename T>
Error failure_of(const Future<T>& future) {
  try {
    future.result();
  } catch (const Error& error) {
    return error;
  }
  throw std::logic_error("the call succeeded");
}

class TwoPeers : public testing::Test {
 protected:
  TwoPeers() {
    server.define("ping", [] {});
    client.connect(server.listen());
  }

  /// Returns once the server has received all that the client sent before.
  void sync() { client.call<void>("server", "ping"); }

  /// Defines "later", whose calls wait in `replies`.
  void define_later() {
    server.define("later", [this](Reply<int> reply) { replies.put(std::move(reply)); });
  }

  Channel<Reply<int>> replies;
  Peer server{{.name = "server", .timeout = kLongEnough}};
  Peer client{{.name = "client", .timeout = kLongEnough}};
};

}  // namespace oxcart::test
