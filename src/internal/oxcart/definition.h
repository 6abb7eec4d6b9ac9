#pragma once

#include <pthread.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "oxcart/invocation.h"
#include "oxcart/options.h"
#include "oxcart/tree/detail/value.h"
#include "oxcart/tree/device.h"
#include "oxcart/tree/tree.h"

// A function as either language defines it.

namespace oxcart {

class Function;
struct Definition;
struct FunctionHost;

struct Parameter {
  std::string name;
  bool by_position = true;
  bool by_keyword = true;
  bool required = true;
  /// Stands in for a missing argument, so that giving it and leaving it out share a batch.
  std::optional<Value> fallback{};
  bool is_tensor = false;  ///< Numbers, and lists of them, become tensors before they are batched.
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

/// Whether a handler sends items, through `Invocation::items`.
enum class Yields : std::uint8_t {
  kNo,
  kYes,
  kMaybe,  ///< It wraps one that does, so it gets both kinds of call.
};

/// With these, the function's own handler is the `start` of `Steps`, and replies with a state.
struct StepHandlers {
  Handler step;
  OnClose on_close;
};

struct FunctionOptions {
  std::optional<Batching> batch;
  Signature signature;
  /// Where the arguments arrive: none for the CPU, one for all workers, or one for each.
  std::vector<ArrayDevice> devices;
  /// The thread that the handler passes its work to, if any. It cannot wait for this function.
  std::optional<pthread_t> runs_on;
  /// Makes a tree of a pickled mapping, so that it can be batched. Only workers call it.
  std::function<Tree(const Pickled&)> open_mapping{};
  std::optional<State> state{};
  Yields yields = Yields::kNo;
  std::optional<StepHandlers> steps{};
  /// Set for a kind of function that has a queue of its own, as a replay's methods do.
  std::function<std::shared_ptr<Function>(Definition, const FunctionHost&)> make_function{};
};

/// How functions that are defined together are run.
struct PoolOptions {
  std::size_t workers = 1;
  /// They are an actor's methods, so a caller's calls to them start in the order sent.
  bool is_actor = false;
  /// No thread is started. The one worker is whichever thread runs what `define` returns.
  bool borrows_thread = false;
  /// Calls to one wait for calls to another, so those that lack credit must not hold up the rest.
  bool wait_for_each_other = false;
  /// The calls that may wait, to all of them together.
  std::optional<std::size_t> max_queued{};
};

struct Definition {
  std::string name;
  Handler handler;
  FunctionOptions options;
};

}  // namespace oxcart
