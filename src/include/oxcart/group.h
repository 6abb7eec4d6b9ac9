#pragma once

#include <ATen/core/TensorBase.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/future.h"
#include "oxcart/peer.h"

namespace oxcart {

class Membership;

enum class ReduceOp : std::uint8_t { kSum, kMean, kMin, kMax };

/// The members of a group during one epoch, as a `Backend` sees them. Any thread may use it.
class Cohort {
 public:
  virtual ~Cohort() = default;

  virtual std::size_t rank() const = 0;
  virtual std::size_t size() const = 0;
  /// The IP address at which the others reach this host.
  virtual std::string host() const = 0;
  virtual bool is_over() const = 0;

  /// A member takes each `label` once.
  virtual void send(std::span<const std::size_t> ranks, std::string_view label,
                    const Tree& tree) = 0;
  /// It fails with `kGroupChanged` when the epoch ends.
  virtual Future receive(std::string_view label) = 0;
};

/// Reduces over something other than the peers' links. There is one for each epoch, with a thread
/// to itself. Nobody waits for that thread once the epoch is over, so it may be stuck for a while.
class Backend {
 public:
  virtual ~Backend() = default;
  /// Reduces `flat` in place, or returns false to leave it to the peers' links. `op` is never
  /// `kMean`. An exception ends the epoch.
  virtual bool reduce(const at::TensorBase& flat, ReduceOp op) = 0;
};

struct GroupOptions {
  std::string broker = "broker";
  /// With fewer members than the largest of their values, the group has none.
  std::size_t min_size = 1;
  /// Members must agree on it.
  std::string backend_name = "oxcart";
  std::function<std::unique_ptr<Backend>(std::shared_ptr<Cohort>)> make_backend{};
};

/// A peer's place among the peers that have joined one name at a `Broker`. It lasts until `leave`
/// or the peer's end, even if this handle goes. Any thread may use it.
class Group {
 public:
  using Fold = std::function<Tree(Tree, Tree)>;

  /// It never waits. A peer that is not listening starts to, on the interface that reaches the
  /// broker.
  Group(const Peer& peer, std::string name, GroupOptions options = {});

  /// Oldest first.
  std::vector<std::string> members() const;
  std::uint64_t epoch() const;
  /// Waits until the group has `size` members or more, and this one can work without the broker.
  /// Throws if that is not so by `until`.
  void wait(std::size_t size, rpc::TimePoint until = rpc::kNever,
            rpc::Interrupt interrupt = nullptr) const;
  void leave();

  /// Each member's nth call with a key meets the others' nth. `tree` is captured first. The members
  /// that stay all get the result, or all get an error: `kGroupChanged` if the epoch ended,
  /// `kBatch` if their trees differ, and `kTimeout` if one did not call within the peer's timeout.
  Future all_reduce(const Tree& tree, ReduceOp op = ReduceOp::kSum, std::string key = {});
  /// The oldest member folds the trees from left to right, on the CPU. They may differ.
  Future all_reduce(const Tree& tree, Fold fold, std::string key = {});

 private:
  friend class Accumulator;

  std::shared_ptr<Membership> membership_;
};

}  // namespace oxcart
