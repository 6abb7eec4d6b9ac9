#pragma once

#include <pthread.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "oxcart/batching/accelerator.h"
#include "oxcart/batching/rules.h"
#include "oxcart/batching/value.h"
#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/options.h"

namespace oxcart {

struct PeerOptions {
  rpc::NodeOptions node;
  rpc::Duration timeout = std::chrono::seconds(60);
  std::size_t max_depth = 64;
  std::size_t max_leaves = std::size_t{1} << 22;  ///< Of one tree. It may have as many containers.
  bool allow_pickle = false;
};

struct CallOptions {
  std::optional<rpc::Duration> timeout;  ///< The peer's, if not given.
  rpc::Interrupt interrupt = nullptr;
  std::int32_t priority = 0;  ///< A higher one goes first, on the link and at the server.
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
  PadRules pad;
  /// Caps a batch's rows, fillers included, times the padded positions of a row of any one leaf.
  std::optional<std::int64_t> max_cost;
};

struct Parameter {
  std::string name;
  bool by_position = true;
  bool by_keyword = true;
  bool required = true;
  /// Stands in for a missing argument, so that giving it and leaving it out share a batch.
  std::optional<Value> fallback{};
};

/// Names the arguments of a batched function, so that `f(x)` and `f(tokens=x)` share a batch. The
/// handler gets every argument under its name. A call that does not suit it fails alone.
struct Signature {
  std::vector<Parameter> parameters;
  /// The name of the tuple that takes further positional arguments. Empty refuses them.
  std::string rest = "args";
  /// Such a keyword gets the prefix "**" if `rest` or a positional-only parameter has its name.
  bool takes_other_keywords = true;
};

struct FunctionOptions {
  std::optional<Batching> batch;
  Signature signature;
  /// Where the arguments arrive: none for the CPU, one for all workers, or one for each.
  std::vector<c10::Device> devices;
  std::shared_ptr<Accelerator> accelerator = Accelerator::of_torch();
  /// The thread that the handler passes its work to, if any. It cannot wait for this function.
  std::optional<pthread_t> runs_on;
};

}  // namespace oxcart
