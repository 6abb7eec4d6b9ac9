#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <numeric>
#include <string>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "../typed_peers.h"

// What the tests of sessions and streams share.

namespace oxcart::test {

using Ints = std::vector<std::int64_t>;
using Ending = std::pair<Ints, EndReason>;

template <typename Condition>
bool eventually(const Condition& holds) {
  const auto until = std::chrono::steady_clock::now() + kLongEnough;
  while (!holds()) {
    if (std::chrono::steady_clock::now() > until) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

inline Error failure_in(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error;
  }
  throw std::logic_error("nothing was thrown");
}

/// At most `count` more items.
inline Ints read_items(const Stream<std::int64_t>& stream, std::size_t count = SIZE_MAX) {
  Ints items;
  while (items.size() < count) {
    const std::optional<std::int64_t> item = stream.next();
    if (!item) break;
    items.push_back(*item);
  }
  return items;
}

inline Ints ints_from(std::int64_t first, std::size_t count) {
  Ints ints(count);
  std::iota(ints.begin(), ints.end(), first);
  return ints;
}

/// An object of the server's program. `alive` counts those that exist.
class Counted {
 public:
  explicit Counted(std::atomic<int>& alive) : alive_(alive) { ++alive_; }
  Counted(const Counted&) = delete;
  Counted& operator=(const Counted&) = delete;
  ~Counted() { --alive_; }

  std::int64_t value = 0;

 private:
  std::atomic<int>& alive_;
};
using CountedPtr = std::shared_ptr<Counted>;

// Handlers whose state spells out the digits that they were given, and so shows their order.

inline std::pair<std::int64_t, std::int64_t> append_digit(std::int64_t state, int digit) {
  if (digit < 0) throw std::domain_error("no digit");
  return {state * 10 + digit, state * 10 + digit};
}

/// It writes to its state even if it then throws.
inline std::pair<Array, Array> append_digits(Array state, const Array& digits) {
  const Ints given = digits.to_vector<std::int64_t>();
  for (std::size_t i = 0; i < given.size(); ++i) {
    std::int64_t& row = state.elements<std::int64_t>()[i];
    row = append_digit(row, static_cast<int>(given[i])).first;
  }
  return {state, state};
}

inline Generator<std::int64_t> count_to(std::int64_t limit) {
  for (std::int64_t at = 1; at <= limit; ++at) co_yield at;
}

// The same as `Steps`.

struct Counters {
  Array at;
  Array limit;
  OXCART_FIELDS(at, limit)
};
using CountersStep = std::tuple<Counters, Array, std::vector<bool>>;

inline Counters start_counters(const Array& limit) {
  return {Array::zeros<std::int64_t>(limit.sizes), limit};
}

inline CountersStep step_counters(Counters state) {
  std::vector<bool> done;
  for (std::int64_t& at : state.at.elements<std::int64_t>()) {
    done.push_back(++at >= state.limit.elements<std::int64_t>()[done.size()]);
  }
  return {state, state.at, done};
}

/// What handlers tell a test. It is a base, so that it outlives the peers.
struct Witnesses {
  OnClose record_ending() {
    return [this](const Ints& slots, EndReason reason) { endings.put({slots, reason}); };
  }
  /// For a handler: reports `seen`, and waits until the test lets it go on.
  void pause(Ints seen = {}) {
    paused.put(std::move(seen));
    resumed.take();
  }
  void resume() { resumed.put(true); }

  Channel<Ending> endings;
  Channel<Ints> paused;
  Channel<bool> resumed;
  std::atomic<int> alive = 0;
};

class WitnessedPeers : public Witnesses, public TwoPeers {
 protected:
  Session open(std::int64_t rows = 1) { return client.open("server", "f", rows); }
  Stream<std::int64_t> stream(std::int64_t limit) {
    return client.stream<std::int64_t>("server", "f", limit);
  }
  FunctionStats stats() { return server.stats().functions.at("f"); }
};

inline constexpr std::int64_t kEndless = std::int64_t{1} << 60;

}  // namespace oxcart::test
