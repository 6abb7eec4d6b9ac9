#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/batching/batcher.h"
#include "oxcart/batching/tree.h"
#include "oxcart/future.h"
#include "oxcart/invocation.h"
#include "oxcart/options.h"
#include "oxcart/rpc/node.h"
#include "oxcart/stats.h"
#include "oxcart/subscription.h"

namespace oxcart {

class FunctionTable;
class Publisher;
class Residence;

struct Definition {
  std::string name;
  Handler handler;
  FunctionOptions options;
};

/// A named party that calls, and is called by, others. Any thread may call any method.
///
/// Bad arguments throw `std::invalid_argument`, trees that cannot travel `EncodeError`, and calls
/// that fail `rpc::Error`.
class Peer {
 public:
  explicit Peer(PeerOptions options = {});
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer();

  const std::string& name() const { return node_->name(); }
  const PeerOptions& options() const { return options_; }

  /// See `rpc::Node::listen`.
  std::string listen(std::string_view address = "127.0.0.1:0", std::string_view advertise = {}) {
    return node_->listen(address, advertise);
  }
  void connect(std::string_view address) { node_->connect(address); }

  /// Defines all of `definitions` or none. They share `workers` threads, and one queue.
  /// So one function is a service, and several on one worker are an actor.
  void define(std::vector<Definition> definitions, std::size_t workers = 1);
  /// Calls that were accepted still run.
  void undefine(std::string_view name);
  /// Defines a function that adds its one argument to `batcher`, which must have a capacity.
  void collect(std::string name, std::shared_ptr<Batcher> batcher, JoinMode mode);

  /// `arguments` has a root of `NodeKind::kArguments`, and is captured before these return.
  Tree call(std::string_view to, std::string_view function, const Tree& arguments,
            const CallOptions& options = {});
  Future submit(std::string_view to, std::string_view function, const Tree& arguments,
                const CallOptions& options = {});

  /// Captures `tree` as the topic's newest value, and returns its version: by default, the last
  /// plus 1. It never waits for a subscriber.
  std::int64_t publish(std::string_view topic, const Tree& tree,
                       std::optional<std::int64_t> version = std::nullopt);
  /// For a glob, it follows one match for as long as that lives.
  Subscription subscribe(std::string publisher, std::string topic) const;

  PeerStats stats() const;

  /// Lets accepted calls finish for up to `drain`, then fails the rest. A handler that is still
  /// running is left to end by itself. Later calls throw `reason`, if one is given.
  void close(rpc::Duration drain = {}, rpc::Interrupt interrupt = nullptr,
             const std::optional<rpc::Error>& reason = std::nullopt);

 private:
  friend struct Site;

  std::shared_ptr<const Function> local_function(std::string_view to,
                                                 std::string_view function) const;

  const PeerOptions options_;
  const DecodeRules rules_;
  const std::shared_ptr<FunctionTable> functions_;
  const std::shared_ptr<Publisher> publisher_;
  const std::shared_ptr<Residence> residence_;
  const std::shared_ptr<rpc::Node> node_;
};

}  // namespace oxcart
