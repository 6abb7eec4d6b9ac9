#include "groups/collectives/reducer.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "groups/collectives/arithmetic.h"
#include "groups/collectives/ring.h"
#include "oxcart/tree/detail/framework.h"
#include "runtime/background_error.h"

namespace oxcart {
namespace {

constexpr std::uint64_t kPieceBytes = 2 << 20;

Promise::Outcome fold_all(const detail::Fold& fold, std::vector<Tree> trees) {
  try {
    for (std::size_t i = 1; i < trees.size(); ++i) {
      trees[0] = fold(std::move(trees[0]), std::move(trees[i]));
    }
    return std::move(trees[0]);
  } catch (const std::exception&) {
    return BackgroundError::current().error;
  }
}

// A user's function cannot be interrupted, so it gets an executor that can be left behind.
Promise::Outcome fold_in_time(const PeerContext& peer_context, detail::Fold fold,
                              std::vector<Tree> trees) {
  const auto promise = std::make_shared<Promise>();
  SerialExecutor executor("oxcart-fold");
  executor.post([promise, fold = std::move(fold), trees = std::move(trees)]() mutable {
    const GradientsOff gradients_off;
    promise->settle(fold_all(fold, std::move(trees)));
  });
  if (promise->wait(rpc::after(rpc::Clock::now(), peer_context.options.timeout), nullptr)) {
    return promise->outcome();
  }
  executor.detach();
  return rpc::Error(rpc::ErrorKind::kTimeout,
                    fmt::format("the function given as op did not return in time on '{}'",
                                peer_context.node->name()));
}

Promise::Outcome fold_at_coordinator(ReducerContext& epoch, Reduction& reduction,
                                     std::uint64_t ticket) {
  const auto label = [ticket](std::size_t rank) { return fmt::format("fold/{}/{}", ticket, rank); };
  if (epoch.size() == 1) return std::move(reduction.input);
  if (epoch.rank() > 0) {
    epoch.send_outcome(std::array<std::size_t, 1>{0}, label(epoch.rank()),
                       std::move(reduction.input));
    return epoch.await(label(0));
  }
  std::vector<Tree> trees{std::move(reduction.input)};
  std::optional<Promise::Outcome> outcome;
  for (const std::size_t other : epoch.others()) {
    Promise::Outcome next = epoch.await(label(other));
    if (auto* tree = std::get_if<Tree>(&next)) {
      trees.push_back(std::move(*tree));
    } else if (!outcome) {
      outcome = std::move(next);
    }
  }
  if (!outcome) {
    outcome = reduction.op
                  ? fold_all(reduction.fold, std::move(trees))
                  : fold_in_time(epoch.peer_context(), std::move(reduction.fold), std::move(trees));
  }
  return epoch.send_outcome(epoch.others(), label(0), *outcome).value_or(std::move(*outcome));
}

Promise::Outcome reduce_buckets(ReducerContext& epoch, Reduction& reduction, std::uint64_t ticket,
                                Backend* backend) {
  const ReduceOp op = reduction.op == ReduceOp::kMean ? ReduceOp::kSum : reduction.op.value();
  const auto piece_bytes = static_cast<std::int64_t>(
      std::min(kPieceBytes, epoch.peer_context().options.limits.max_message_bytes / 2));
  Buckets& buckets = reduction.buckets.value();
  if (epoch.is_extended()) buckets.widen(epoch.size());
  std::size_t index = 0;
  buckets.for_each_flat([&](const Array& flat) {
    const std::string label = fmt::format("ring/{}/{}", ticket, index++);
    // Gloo and NCCL may lose a NaN when they compare.
    const bool needs_ring = epoch.is_extended() && op != ReduceOp::kSum && is_inexact(flat);
    const bool is_done = backend != nullptr && !needs_ring && backend->reduce(flat, op);
    if (!is_done && epoch.size() > 1) reduce_round_ring(epoch, label, flat, op, piece_bytes);
  });
  try {
    return std::move(buckets).finish(reduction.outline, epoch.size());
  } catch (const BatchError&) {
    return BackgroundError::current().error;  // All members find the same.
  }
}

Promise::Outcome carry_out(ReducerContext& epoch, Reduction& reduction, std::uint64_t ticket,
                           Backend* backend) {
  if (reduction.is_wanted && !reduction.is_wanted(reduction.outline)) return reduction.outline;
  if (reduction.fold) {
    Promise::Outcome folded = fold_at_coordinator(epoch, reduction, ticket);
    if (!reduction.op || std::holds_alternative<rpc::Error>(folded)) return folded;
    reduction.input = std::get<Tree>(std::move(folded));
  }
  return reduce_buckets(epoch, reduction, ticket, backend);
}

}  // namespace

// What the executor's tasks work on.
class Reducer::Worker {
 public:
  Worker(std::shared_ptr<ReducerContext> epoch, MakeBackend make_backend, SerialExecutor& executor)
      : epoch_(std::move(epoch)), executor_(executor), make_backend_(std::move(make_backend)) {}

  // Tickets may come out of order.
  void add(std::uint64_t ticket, std::shared_ptr<Reduction> reduction) {
    executor_.assert_current();
    waiting_.emplace(ticket, std::move(reduction));
    for (; waiting_.contains(next_ticket_) && !epoch_->is_over(); ++next_ticket_) {
      const std::shared_ptr<Reduction> next = std::move(waiting_.extract(next_ticket_).mapped());
      if (next->op && make_backend_) backend_ = std::exchange(make_backend_, nullptr)(epoch_);
      epoch_->hold(next_ticket_, carry_out(*epoch_, *next, next_ticket_, backend_.get()));
    }
  }

  void fail(rpc::Error error) {
    executor_.cancel();
    epoch_->fail(std::move(error));
  }

 private:
  const std::shared_ptr<ReducerContext> epoch_;
  SerialExecutor& executor_;
  MakeBackend make_backend_ OXCART_GUARDED_BY(executor_);
  std::unique_ptr<Backend> backend_ OXCART_GUARDED_BY(executor_);
  std::map<std::uint64_t, std::shared_ptr<Reduction>> waiting_ OXCART_GUARDED_BY(executor_);
  std::uint64_t next_ticket_ OXCART_GUARDED_BY(executor_) = 0;
};

void Reducer::start(const std::shared_ptr<ReducerContext>& epoch, MakeBackend make_backend) {
  const auto worker = std::make_shared<Worker>(epoch, std::move(make_backend), executor_);
  worker_ = worker;
  executor_.on_error([worker](const std::exception& /*error*/) {
    worker->fail(BackgroundError::current().error);
  });
  // The epoch's last owner may hold the GIL, which the thread needs in order to end.
  executor_.detach();
}

void Reducer::add(std::uint64_t ticket, std::shared_ptr<Reduction> reduction) {
  executor_.post([worker = worker_, ticket, reduction = std::move(reduction)]() mutable {
    worker.lock()->add(ticket, std::move(reduction));
  });
}

}  // namespace oxcart
