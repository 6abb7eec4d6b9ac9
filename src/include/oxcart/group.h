#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "oxcart/future.h"
#include "oxcart/peer.h"

namespace oxcart {

class GroupService;
struct GroupSetup;

enum class ReduceOp : std::uint8_t { kSum, kMean, kMin, kMax };

namespace detail {
using Fold = std::function<Tree(Tree, Tree)>;
}

struct GroupOptions {
  std::string broker = "broker";
  /// With fewer members than the largest of their values, the group has none.
  std::size_t min_size = 1;
};

/// A peer's place among the peers that have joined one name at a `Broker`. It lasts until `leave`
/// or the peer's end, even if this handle goes. Any thread may use it.
class Group {
 public:
  /// It never waits. A peer that is not listening starts to, on the interface that reaches the
  /// broker.
  Group(const Peer& peer, const std::string& name, GroupOptions options = {});

  /// Oldest first.
  std::vector<std::string> members() const;
  std::uint64_t epoch() const;
  /// Waits until the group has `size` members or more, and this one can work without the broker.
  /// Throws if that is not so by `until`.
  void wait(std::size_t size, Deadline until = {}) const;
  void leave();

  /// Each member's nth call with a key meets the others' nth. `tree` is captured first. The members
  /// that stay all get the result, or all get an error: `kGroupChanged` if the epoch ended,
  /// `kBatch` if their trees differ, and `kTimeout` if one did not call within the peer's timeout.
  template <typename T>
  Future<T> all_reduce(const T& tree, ReduceOp op = ReduceOp::kSum, std::string key = {}) {
    return {reduce(to_tree(tree), op, std::move(key)), dispatcher_};
  }
  /// The oldest member folds the trees from left to right, on the CPU. They may differ.
  template <typename T, std::invocable<T, T> Fold>
  Future<T> all_reduce(const T& tree, Fold fold, std::string key = {}) {
    auto fold_trees = [fold = std::move(fold)](const Tree& left, const Tree& right) mutable {
      return to_tree<T>(fold(from_tree<T>(left), from_tree<T>(right)));
    };
    return {reduce(to_tree(tree), std::move(fold_trees), std::move(key)), dispatcher_};
  }

 private:
  friend class Accumulator;
  friend struct Untyped;

  Group(const Peer& peer, const GroupSetup& setup, const std::string& name);
  TreeFuture reduce(const Tree& tree, ReduceOp op, std::string key);
  TreeFuture reduce(const Tree& tree, detail::Fold fold, std::string key);

  std::shared_ptr<GroupService> membership_;
  std::shared_ptr<Dispatcher> dispatcher_;
};

}  // namespace oxcart
