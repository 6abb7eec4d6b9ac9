#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "oxcart/batching/rules.h"
#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/options.h"
#include "oxcart/state.h"
#include "oxcart/tree/device.h"

namespace oxcart {

using rpc::Duration;
using rpc::Limits;
using rpc::LogLevel;

/// Has the host run a task, now or later and on any thread.
using Executor = std::function<void(std::function<void()>)>;

struct PeerOptions {
  std::string name{};  ///< Empty asks for a random one.
  Duration timeout = std::chrono::seconds(60);
  /// The secret that all peers share, or by default OXCART_TOKEN. Empty means none.
  std::optional<std::string> token{};
  bool insecure = false;      ///< Without a token, admit other users and hosts.
  bool shared_memory = true;  ///< Move links within one host to shared memory.
  /// Accept pickled objects. C++ cannot open one, but can pass it on in a `Tree`.
  bool allow_pickle = false;
  bool spin = true;  ///< A waiting thread may spin briefly before it sleeps.
  Limits limits{};
  std::size_t max_depth = 64;
  std::size_t max_leaves = std::size_t{1} << 22;  ///< Of one tree. It may have as many containers.
  rpc::LogSink log{};                             ///< Without one, nothing is logged.
  /// Runs handlers and callbacks, and resumes coroutines, in place of the peer's own threads.
  Executor executor{};
};

struct CallOptions {
  std::optional<Duration> timeout{};  ///< The peer's, if not given.
  std::int32_t priority = 0;          ///< A higher one goes first, on the link and at the server.
  /// How often a call that may have run is sent again, if its peer is lost before the deadline.
  std::uint32_t retries = 0;
};

/// How calls to a function are joined into batches.
struct Batching {
  /// Throws `std::invalid_argument`.
  void validate() const;

  std::int64_t max_size = 1;
  /// With none, it learns how long to wait. `Duration::max()` gives only full batches.
  std::optional<Duration> max_wait{};
  JoinMode mode = JoinMode::kStack;
  ValueRules values{};
  /// Filler rows round a batch up to one of these.
  std::vector<std::int64_t> sizes{};
  bool isolate_errors = false;
  PadRules pad{};
  /// Caps a batch's rows, fillers included, times the padded positions of a row of any one leaf.
  std::optional<std::int64_t> max_cost{};
};

struct DefineOptions {
  /// Of the handler's parameters, for keywords, paths and errors. By default "arg0", "arg1"...
  std::vector<std::string> names{};
  std::optional<Batching> batch{};
  /// So many calls, or batches, run at once.
  std::size_t workers = 1;
  /// Where the arguments arrive: none for the CPU, one for all workers, or one for each.
  Devices devices{};
  /// With it, the function is called through sessions.
  std::optional<State> state{};
  /// A call is refused with `kOverloaded` while so many wait. With 0, it needs a free worker.
  std::optional<std::size_t> max_queued{};
};

}  // namespace oxcart
