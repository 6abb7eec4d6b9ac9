#pragma once

#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "oxcart/backend.h"
#include "oxcart/broker.h"
#include "oxcart/definition.h"
#include "oxcart/group.h"
#include "oxcart/peer.h"
#include "oxcart/rpc/node.h"

namespace oxcart {

/// The trees beneath the typed API, for a language that has types of its own.
struct Untyped {
  static const PeerOptions& options(const Peer& peer) { return peer.options_; }
  static rpc::Node& node(const Peer& peer) { return *peer.node_; }

  /// Defines all of `definitions` or none. They share `workers` threads, and one queue.
  static void define(Peer& peer, std::vector<Definition> definitions, std::size_t workers = 1,
                     std::optional<std::size_t> max_queued = {}) {
    peer.serve(std::move(definitions), {.workers = workers, .max_queued = max_queued});
  }
  /// Defines an actor's methods likewise. With `borrows_thread`, it returns the work of their
  /// worker, which ends with them or with what its interrupt throws.
  static std::function<void(rpc::Interrupt)> expose(Peer& peer, std::vector<Definition> methods,
                                                    bool borrows_thread = false,
                                                    std::optional<std::size_t> max_queued = {}) {
    return peer.serve(
        std::move(methods),
        {.is_actor = true, .borrows_thread = borrows_thread, .max_queued = max_queued});
  }

  /// `arguments` has a root of `NodeKind::kArguments`.
  static Tree call(Peer& peer, std::string_view to, std::string_view function,
                   const Tree& arguments, const CallOptions& options = {},
                   rpc::Interrupt interrupt = nullptr) {
    return peer.call_tree(to, function, arguments, options, interrupt);
  }
  static TreeFuture submit(Peer& peer, std::string_view to, std::string_view function,
                           const Tree& arguments, const CallOptions& options = {},
                           rpc::Interrupt interrupt = nullptr) {
    return peer.submit_tree(to, function, arguments, options, interrupt);
  }
  /// To each live match of `to`, once there is one.
  static std::map<std::string, TreeFuture> submit_to_all(Peer& peer, std::string_view to,
                                                         std::string_view function,
                                                         const Tree& arguments,
                                                         const CallOptions& options,
                                                         rpc::Interrupt interrupt) {
    return peer.submit_to_all(to, function, arguments, options, interrupt);
  }
  static TreeStream stream(Peer& peer, std::string_view to, std::string_view function,
                           const Tree& arguments, const CallOptions& options,
                           rpc::Interrupt interrupt) {
    return peer.stream_tree(to, function, arguments, options, interrupt);
  }

  static Session open(Peer& peer, std::string_view to, std::string_view function, std::int64_t rows,
                      const CallOptions& options, rpc::Interrupt interrupt) {
    return peer.open_session(to, function, rows, options, interrupt);
  }
  static Tree call(const Session& session, const Tree& arguments, rpc::Interrupt interrupt) {
    return session.call_tree(arguments, interrupt);
  }
  static TreeFuture submit(const Session& session, const Tree& arguments,
                           rpc::Interrupt interrupt) {
    return session.submit_tree(arguments, interrupt);
  }
  static void reset(const Session& session, const std::vector<bool>& mask,
                    rpc::Interrupt interrupt) {
    session.reset_rows(mask, interrupt);
  }

  static Array allocate(Peer& peer, std::string_view to, ShapeView shape, const DType& dtype,
                        bool waits, rpc::Interrupt interrupt) {
    return peer.allocate_array(to, shape, dtype.scalar, waits, interrupt);
  }

  static void close(Peer& peer, Duration drain, rpc::Interrupt interrupt) {
    peer.end(drain, interrupt);
  }
  /// Whether a drain on this thread could be waiting for the thread itself.
  static bool is_own_thread(const Peer& peer) { return peer.is_own_thread(); }
  /// The peer's destructor then waits no longer than `close` does.
  static void leave_handlers_behind(Peer& peer) { peer.waits_for_handlers_ = false; }

  static void keep_only(Broker& broker, std::string group, std::set<std::string> names) {
    broker.keep_only(std::move(group), std::move(names));
  }
  static Group join(const Peer& peer, const std::string& name, const GroupSetup& setup) {
    return {peer, setup, name};
  }
  /// `how` is a `ReduceOp` or a `detail::Fold`.
  template <typename How>
  static TreeFuture all_reduce(Group& group, const Tree& tree, How how, std::string key) {
    return group.reduce(tree, std::move(how), std::move(key));
  }
};

}  // namespace oxcart
