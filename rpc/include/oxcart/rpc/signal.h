#pragma once

#include <atomic>
#include <cstdint>

namespace oxcart::rpc {

/// Something that threads wait for while they read a node's links. Read `epoch()`, check the
/// condition, then wait for the epoch to change: no notification can fall between the two.
class Signal {
 public:
  std::uint32_t epoch() const { return epoch_.load(); }

 private:
  friend class Poller;

  std::atomic<std::uint32_t> epoch_{0};
  std::atomic<std::uint32_t> awake_{0};   // Waiters that will see a change without being woken.
  std::atomic<std::uint32_t> asleep_{0};  // Waiters on the futex.
};

}  // namespace oxcart::rpc
