#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "oxcart/backend.h"
#include "oxcart/definition.h"
#include "oxcart/group.h"
#include "oxcart/peer.h"

namespace oxcart {

/// The trees beneath the typed API, for a language that has types of its own.
struct Untyped {
  static const PeerOptions& options(const Peer& peer) { return peer.options_; }

  /// Defines all of `definitions` or none. They share `workers` threads, and one queue.
  /// So one function is a service, and several on one worker are an actor.
  static void define(Peer& peer, std::vector<Definition> definitions, std::size_t workers = 1) {
    peer.serve(std::move(definitions), workers);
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

  static at::TensorBase allocate(Peer& peer, std::string_view to, c10::IntArrayRef shape,
                                 c10::ScalarType dtype, bool waits, rpc::Interrupt interrupt) {
    return peer.allocate_tensor(to, shape, dtype, waits, interrupt);
  }

  /// Later calls throw `reason`, if one is given.
  static void close(Peer& peer, Duration drain, rpc::Interrupt interrupt,
                    const std::optional<Error>& reason) {
    peer.end(drain, interrupt, reason);
  }
  /// The peer's destructor then waits no longer than `close` does.
  static void leave_handlers_behind(Peer& peer) { peer.waits_for_handlers_ = false; }

  static Group join(const Peer& peer, std::string name, GroupSetup setup) {
    return {peer, std::move(setup), std::move(name)};
  }
  /// `how` is a `ReduceOp` or a `detail::Fold`.
  template <typename How>
  static TreeFuture all_reduce(Group& group, const Tree& tree, How how, std::string key) {
    return group.reduce(tree, std::move(how), std::move(key));
  }
};

}  // namespace oxcart
