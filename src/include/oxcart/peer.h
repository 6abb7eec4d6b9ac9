#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "oxcart/arguments.h"
#include "oxcart/base/mutex.h"
#include "oxcart/batching/batcher.h"
#include "oxcart/batching/padded_array.h"
#include "oxcart/detail/typed_handler.h"
#include "oxcart/future.h"
#include "oxcart/gift.h"
#include "oxcart/options.h"
#include "oxcart/session.h"
#include "oxcart/stats.h"
#include "oxcart/stream.h"
#include "oxcart/subscription.h"

namespace oxcart {

namespace rpc {
class Node;
}

class ErrorLog;
class Function;
class FunctionTable;
class Publisher;
class Remote;
class Replay;
class SerialExecutor;
class ServiceRouter;
class WorkerPool;
struct Definition;
struct PoolOptions;

/// A named party that calls, and is called by, others. Any thread may call any method.
///
/// Bad options throw `std::invalid_argument`, values that cannot travel or do not suit their type
/// `EncodeError`, and calls that fail `Error`.
class Peer {
 public:
  explicit Peer(PeerOptions options = {});
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  /// Closes it, and waits for the running handlers and for the callbacks on its own thread, so
  /// that what they refer to can go next. One of those may destroy it too. Its suspended
  /// coroutines are resumed here, with an error.
  ~Peer();

  const std::string& name() const;

  /// Returns the bound address. Peers that look for this one are given `advertise` in its place,
  /// unless that is empty.
  std::string listen(std::string_view address = "127.0.0.1:0", std::string_view advertise = {});
  /// Returns at once, and dials `address` whenever there is no link to it.
  void connect(std::string_view address);

  /// Serves `handler`, which runs with gradients off. A call whose arguments do not suit its
  /// parameters fails, and an `optional` one may be left out. It answers by returning a value, by
  /// returning a `Future`, or through a `Reply`. It streams by returning a `Generator`.
  template <detail::HasSignature Handler>
  void define(std::string name, Handler handler, DefineOptions options = {}) {
    serve(std::move(name), detail::typed_handler(std::move(handler)), std::move(options));
  }
  template <detail::HasSignature Start, detail::HasSignature Step>
  void define(std::string name, Steps<Start, Step> steps, DefineOptions options) {
    serve(std::move(name),
          Steps{detail::typed_handler(std::move(steps.start)),
                detail::typed_handler(std::move(steps.step)), std::move(steps.on_close)},
          std::move(options));
  }
  /// Calls and streams that were accepted still run, and sessions then end.
  void undefine(std::string_view name);
  /// Defines a function that adds its one argument to `batcher`, which must have a capacity.
  void collect(std::string name, std::shared_ptr<Batcher> batcher,
               JoinMode mode = JoinMode::kStack);
  /// Defines the replay's `add`, `sample`, `update` and `len`, with `prefix` before each name.
  void expose(const Replay& replay, const std::string& prefix = {});

  /// The arguments are captured before these return. `to` is a name, or a glob that stands for its
  /// least loaded match.
  template <typename T = Tree, typename... Arguments>
  T call(std::string_view to, std::string_view function, const Arguments&... arguments) {
    return detail::result_as<T>(call_tree(to, function, detail::arguments_of(arguments...), {}));
  }
  /// Waits only for flow control.
  template <typename T = Tree, typename... Arguments>
  Future<T> submit(std::string_view to, std::string_view function, const Arguments&... arguments) {
    return {submit_tree(to, function, detail::arguments_of(arguments...), {}), dispatcher_};
  }
  /// Calls a streaming function. It waits only for flow control, and the timeout is for each item.
  template <typename T = Tree, typename... Arguments>
  Stream<T> stream(std::string_view to, std::string_view function, const Arguments&... arguments) {
    return Stream<T>(stream_tree(to, function, detail::arguments_of(arguments...), {}));
  }
  /// Opens a session of a function that has a `State`. It needs `JoinMode::kCat` for several rows.
  Session open(std::string_view to, std::string_view function, std::int64_t rows = 1) {
    return open_session(to, function, rows, {});
  }
  Remote remote(std::string to, CallOptions options = {});
  /// The sorted names of the live peers that match `glob`, but for this one and those that drain.
  /// It waits a moment for a search that has just begun, and for there to be `at_least`. If there
  /// are fewer after `timeout`, which by default is the peer's, it throws `kTimeout`.
  std::vector<std::string> members(std::string_view glob, std::size_t at_least = 0,
                                   std::optional<Duration> timeout = std::nullopt) const;
  /// An uninitialised tensor to fill and `give` to the peer `to`, which on this host then gets it
  /// with no copy. It waits for their link, as a call does, but not in a handler or a callback.
  ///
  /// It is an `Array` for a `ElementType`. With libtorch, it is an `at::Tensor` for one of torch's
  /// dtypes, or for none, which means float32.
  template <typename DTypeArgument = detail::DefaultDType,
            typename Kind = detail::Allocated<DTypeArgument>>
  typename Kind::Result allocate(std::string_view to, typename Kind::Sizes shape,
                                 DTypeArgument dtype = {}) {
    return Kind::wrap(allocate_array(to, shape, Kind::scalar_type(dtype), may_wait_here()));
  }

  /// Captures `tree` as the topic's newest value, and returns its version: by default, the last
  /// plus 1. It never waits for a subscriber.
  template <typename T>
  std::int64_t publish(std::string_view topic, const T& tree,
                       std::optional<std::int64_t> version = std::nullopt) {
    return publish_tree(topic, to_tree(tree), version);
  }
  /// For a glob, it follows one match for as long as that lives.
  Subscription subscribe(std::string publisher, std::string topic) const;

  PeerStats stats() const;

  /// Lets accepted calls finish for up to `drain`, then fails the rest. A handler that is still
  /// running is left to end by itself. In the peer's own handler or callback, it returns while the
  /// drain goes on, and the destructor waits for that.
  void close(Duration drain = {});

 private:
  friend class Group;
  friend class Remote;
  friend struct PeerContext;
  friend struct Untyped;

  void serve(std::string name, detail::TypedHandler handler, DefineOptions options);
  void serve(std::string name, Steps<detail::TypedHandler, detail::TypedHandler> steps,
             DefineOptions options);
  std::function<void(rpc::Interrupt)> serve(std::vector<Definition> definitions,
                                            const PoolOptions& options);
  Tree call_tree(std::string_view to, std::string_view function, const Tree& arguments,
                 const CallOptions& options, rpc::Interrupt interrupt = nullptr);
  TreeFuture submit_tree(std::string_view to, std::string_view function, const Tree& arguments,
                         const CallOptions& options, rpc::Interrupt interrupt = nullptr);
  std::map<std::string, TreeFuture> submit_to_all(std::string_view to, std::string_view function,
                                                  const Tree& arguments, const CallOptions& options,
                                                  rpc::Interrupt interrupt);
  TreeStream stream_tree(std::string_view to, std::string_view function, const Tree& arguments,
                         const CallOptions& options, rpc::Interrupt interrupt = nullptr);
  Session open_session(std::string_view to, std::string_view function, std::int64_t rows,
                       const CallOptions& options, rpc::Interrupt interrupt = nullptr);
  Array allocate_array(std::string_view to, ShapeView shape, ElementType type, bool waits,
                       rpc::Interrupt interrupt = nullptr);
  static bool may_wait_here();
  std::int64_t publish_tree(std::string_view topic, const Tree& tree,
                            std::optional<std::int64_t> version);
  void end(Duration drain, rpc::Interrupt interrupt);
  bool is_own_thread() const;
  /// Null unless the function is this peer's own. See `Function::check_can_wait`.
  std::function<void()> wait_check(std::string_view to, std::string_view function) const;
  std::shared_ptr<const Function> local_function(std::string_view to,
                                                 std::string_view function) const;

  const PeerOptions options_;
  const DecodeRules rules_;
  const std::shared_ptr<FunctionTable> functions_;
  const std::shared_ptr<Publisher> publisher_;
  const std::shared_ptr<ServiceRouter> service_router_;
  const std::shared_ptr<rpc::Node> node_;
  const std::shared_ptr<Dispatcher> dispatcher_;
  const std::shared_ptr<ErrorLog> error_log_;
  const std::unique_ptr<SerialExecutor> drainer_;  // Runs a drain that a handler has asked for.

  Mutex mutex_;
  // For the destructor, whoever has closed them.
  std::vector<std::weak_ptr<WorkerPool>> pools_ OXCART_GUARDED_BY(mutex_);
  bool waits_for_handlers_ = true;
};

/// The functions of another peer, called with options of their own. It refers to its `Peer`.
class Remote {
 public:
  template <typename T = Tree, typename... Arguments>
  T call(std::string_view function, const Arguments&... arguments) const {
    return detail::result_as<T>(
        peer_->call_tree(to_, function, detail::arguments_of(arguments...), options_));
  }
  template <typename T = Tree, typename... Arguments>
  Future<T> submit(std::string_view function, const Arguments&... arguments) const {
    return {peer_->submit_tree(to_, function, detail::arguments_of(arguments...), options_),
            peer_->dispatcher_};
  }
  template <typename T = Tree, typename... Arguments>
  Stream<T> stream(std::string_view function, const Arguments&... arguments) const {
    return Stream<T>(
        peer_->stream_tree(to_, function, detail::arguments_of(arguments...), options_));
  }
  Session open(std::string_view function, std::int64_t rows = 1) const {
    return peer_->open_session(to_, function, rows, options_);
  }

 private:
  friend class Peer;

  Remote(Peer& peer, std::string to, CallOptions options)
      : peer_(&peer), to_(std::move(to)), options_(options) {}

  Peer* peer_;
  std::string to_;
  CallOptions options_;
};

inline Remote Peer::remote(std::string to, CallOptions options) {
  return {*this, std::move(to), options};
}

}  // namespace oxcart

#ifdef OXCART_LIBTORCH
#include "oxcart/libtorch/install_peer.h"
#endif
