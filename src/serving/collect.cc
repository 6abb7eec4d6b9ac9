#include "serving/collect.h"

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

#include "oxcart/rpc/clock.h"

namespace oxcart {
namespace {

// How often a call that waits for room checks that its caller still does.
constexpr rpc::Duration kRecheckEvery = std::chrono::milliseconds(20);

Tree only_argument(Tree arguments) {
  const std::span<const TreeNode> nodes = arguments.structure.nodes();
  if (nodes.front().arity != 1) {
    throw BatchError(fmt::format("a collecting function takes one argument, but {} were given",
                                 nodes.front().arity));
  }
  TreeBuilder item;
  item.rebuild(arguments.structure, 1, [&](std::size_t node) {
    if (nodes[node].kind != NodeKind::kLeaf) return false;
    item.leaf(std::move(arguments.leaves[nodes[node].first_leaf]));
    return true;
  });
  return std::move(item).finish();
}

// Waiting and adding are apart, so that a call that was given up during the wait adds nothing.
bool add_while_wanted(Batcher& batcher, const Tree& item, JoinMode mode, const Invocation& call) {
  while (call.wanted()) {
    if (batcher.add(item, mode, rpc::TimePoint{})) return true;
    batcher.wait_for_room(rpc::Clock::now() + kRecheckEvery);
  }
  return false;
}

}  // namespace

Handler make_collector(std::shared_ptr<Batcher> batcher, JoinMode mode) {
  if (!batcher || !batcher->options().capacity) {
    throw std::invalid_argument(
        "collect needs a Batcher with a capacity, or its callers could fill the memory");
  }
  return [batcher = std::move(batcher), mode](std::unique_ptr<Invocation> call,
                                              StartLock /*start_lock*/) {
    try {
      if (add_while_wanted(*batcher, only_argument(call->take_arguments()), mode, *call)) {
        call->reply(Tree{{}, {Value{}}});
      } else {
        call->fail(
            {rpc::ErrorKind::kTimeout, "the call timed out waiting for room in the batcher"});
      }
    } catch (...) {
      call->fail(current_error(false));
    }
  };
}

}  // namespace oxcart
