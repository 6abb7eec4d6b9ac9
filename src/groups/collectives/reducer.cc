#include "groups/collectives/reducer.h"

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "groups/collectives/ring.h"
#include "oxcart/tree/torch_bridge.h"
#include "runtime/background_error.h"

namespace oxcart {
namespace {

constexpr std::uint64_t kPieceBytes = 2 << 20;

Promise::Outcome fold_all(const detail::Fold& fold, std::vector<Tree> trees) {
  const c10::NoGradGuard no_grad;
  try {
    for (std::size_t i = 1; i < trees.size(); ++i) {
      trees[0] = fold(std::move(trees[0]), std::move(trees[i]));
    }
    return std::move(trees[0]);
  } catch (const std::exception&) {
    return BackgroundError::current().error;
  }
}

// A user's function cannot be interrupted, so it gets a thread that can be left behind.
Promise::Outcome fold_in_time(const PeerContext& peer_context, detail::Fold fold,
                              std::vector<Tree> trees) {
  const auto promise = std::make_shared<Promise>();
  std::thread thread([promise, fold = std::move(fold), trees = std::move(trees)]() mutable {
    promise->settle(fold_all(fold, std::move(trees)));
  });
  if (promise->wait(rpc::after(rpc::Clock::now(), peer_context.options.timeout), nullptr)) {
    thread.join();
    return promise->outcome();
  }
  thread.detach();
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
  for (const at::TensorBase& flat : buckets.flats()) {
    const std::string label = fmt::format("ring/{}/{}", ticket, index++);
    // Gloo and NCCL may lose a NaN when they compare.
    const bool needs_ring = epoch.is_extended() && op != ReduceOp::kSum && flat.is_floating_point();
    const bool is_done = backend != nullptr && !needs_ring && backend->reduce(flat, op);
    if (!is_done && epoch.size() > 1) reduce_round_ring(epoch, label, flat, op, piece_bytes);
  }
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

void Reducer::start(const std::shared_ptr<ReducerContext>& epoch, MakeBackend make_backend) {
  const std::scoped_lock lock(mutex_);
  std::thread([this, epoch, make_backend = std::move(make_backend)]() mutable {
    try {
      run(epoch, std::exchange(make_backend, nullptr));
    } catch (const std::exception&) {
      epoch->fail(BackgroundError::current().error);
    }
    const std::scoped_lock ending(mutex_);
    is_running_ = false;
    changed_.notify_all();
  }).detach();
  is_running_ = true;
}

void Reducer::add(std::uint64_t ticket, std::shared_ptr<Reduction> reduction) {
  const std::scoped_lock lock(mutex_);
  queue_.emplace(ticket, std::move(reduction));
  changed_.notify_all();
}

void Reducer::stop() {
  std::unique_lock lock(mutex_);
  is_stopped_ = true;
  const auto dropped = std::exchange(queue_, {});
  changed_.notify_all();
  lock.unlock();
}

void Reducer::await_end(rpc::TimePoint until) {
  std::unique_lock lock(mutex_);
  changed_.wait_until(lock, until, [this] { return !is_running_; });
}

void Reducer::run(const std::shared_ptr<ReducerContext>& epoch, MakeBackend make_backend) {
  const c10::NoGradGuard no_grad;
  std::unique_ptr<Backend> backend;
  for (std::uint64_t ticket = 0; const auto reduction = next(ticket); ++ticket) {
    if (reduction->op && make_backend) backend = std::exchange(make_backend, nullptr)(epoch);
    epoch->hold(ticket, carry_out(*epoch, *reduction, ticket, backend.get()));
  }
}

std::shared_ptr<Reduction> Reducer::next(std::uint64_t ticket) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return is_stopped_ || queue_.contains(ticket); });
  return is_stopped_ ? nullptr : std::move(queue_.extract(ticket).mapped());
}

}  // namespace oxcart
