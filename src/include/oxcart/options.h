#pragma once

#include <pthread.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "oxcart/batching/collation.h"
#include "oxcart/batching/value.h"
#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/options.h"

namespace oxcart {

struct PeerOptions {
  rpc::NodeOptions node;
  rpc::Duration timeout = std::chrono::seconds(60);
  std::size_t max_depth = 64;
  bool allow_pickle = false;
};

struct CallOptions {
  std::optional<rpc::Duration> timeout;  ///< The peer's, if not given.
  rpc::Interrupt interrupt = nullptr;
};

/// How calls to a function are joined into batches.
struct Batching {
  /// Throws `std::invalid_argument`.
  void validate() const;

  std::int64_t max_size = 1;
  /// With none, a free worker takes what is queued. `Duration::max()` gives only full batches.
  std::optional<rpc::Duration> max_wait;
  JoinMode mode = JoinMode::kStack;
  ValueRules values;
  /// Filler rows round a batch up to one of these.
  std::vector<std::int64_t> sizes;
  bool isolate_errors = false;
};

/// Names the arguments of a batched function, so that `f(x)` and `f(tokens=x)` share a batch.
struct Signature {
  std::vector<std::string> positional;
  /// The name of the tuple that takes further positional arguments. Empty refuses them.
  std::string rest = "args";
  std::map<std::string, Value> defaults;
};

struct FunctionOptions {
  std::optional<Batching> batch;
  Signature signature;
  /// The thread that the handler passes its work to, if any. It cannot wait for this function.
  std::optional<pthread_t> runs_on;
};

}  // namespace oxcart
