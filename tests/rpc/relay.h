#pragma once

#include <sys/socket.h>

#include <array>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <utility>

#include "raw_peer.h"

namespace oxcart::rpc {

/// Passes TCP connections on to `target`, one at a time.
class Relay {
 public:
  /// How many bytes the next connection carries, in both directions together, before it is cut.
  using Lifetime = std::function<std::size_t()>;

  explicit Relay(
      const std::string& target, Lifetime lifetime = [] { return std::string::npos; })
      : target_(endpoint_of(target)),
        lifetime_(std::move(lifetime)),
        thread_([this](const std::stop_token& stop) { run(stop); }) {}

  std::string address() const {
    return Endpoint::of_socket(listener_.get()).to_address().to_string();
  }

  /// The start of all that has passed.
  std::string transcript() const {
    const std::scoped_lock lock(mutex_);
    return transcript_;
  }

  /// Damages the next bytes that pass.
  void flip_a_bit() {
    const std::scoped_lock lock(mutex_);
    flips_ = true;
  }

 private:
  struct Direction {
    int from;
    int to;
    std::string pending{};
  };

  void run(const std::stop_token& stop) {
    while (!stop.stop_requested()) {
      if (!is_ready(listener_.get(), POLLIN, 5ms)) continue;
      const Fd near = accept_from(listener_);
      if (!near) continue;
      try {
        carry(near, dial(target_), stop);
      } catch (const std::system_error&) {
        continue;  // The target has closed.
      }
    }
  }

  void carry(const Fd& near, const Fd& far, const std::stop_token& stop) {
    std::array<Direction, 2> ways{{{near.get(), far.get()}, {far.get(), near.get()}}};
    const auto awaited = [](const Direction& way) {
      return way.pending.empty() ? pollfd{way.from, POLLIN, 0} : pollfd{way.to, POLLOUT, 0};
    };
    for (std::size_t left = lifetime_(); !stop.stop_requested();) {
      std::array requests{awaited(ways[0]), awaited(ways[1])};
      poll(requests.data(), requests.size(), 5);
      if (!pass(ways[0], left) || !pass(ways[1], left)) return;
    }
  }

  /// Returns false when the connection is over.
  bool pass(Direction& way, std::size_t& left) {
    if (way.pending.empty()) {
      const ssize_t count = recv(way.from, buffer_.data(), buffer_.size(), 0);
      if (count <= 0) return count < 0 && errno == EAGAIN;
      way.pending.assign(buffer_.data(), count);
      const std::scoped_lock lock(mutex_);
      if (transcript_.size() < 1 << 20) transcript_ += way.pending;
      if (std::exchange(flips_, false)) way.pending.back() ^= 1;
    }
    const ssize_t sent =
        send(way.to, way.pending.data(), std::min(way.pending.size(), left), MSG_NOSIGNAL);
    if (sent < 0) return errno == EAGAIN;
    way.pending.erase(0, sent);
    left -= sent;
    return left > 0;
  }

  const Endpoint target_;
  const Lifetime lifetime_;
  const Fd listener_ = listen_on(endpoint_of("127.0.0.1:0"), "the relay's address");
  std::string buffer_ = std::string(64 << 10, '\0');

  mutable std::mutex mutex_;
  std::string transcript_;
  bool flips_ = false;

  std::jthread thread_;
};

}  // namespace oxcart::rpc
