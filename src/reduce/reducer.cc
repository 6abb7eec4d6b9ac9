#include "reduce/reducer.h"

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "peer/trouble.h"
#include "reduce/epoch.h"
#include "reduce/ring.h"

namespace oxcart {
namespace {

constexpr std::uint64_t kPieceBytes = 2 << 20;

Promise::Outcome fold_at_chair(Epoch& epoch, Reduction& reduction, std::uint64_t ticket) {
  const auto label = [ticket](std::size_t rank) { return fmt::format("fold/{}/{}", ticket, rank); };
  const std::size_t rank = epoch.rank();
  Promise::Outcome outcome = std::move(reduction.input);
  if (rank > 0) {
    epoch.send_outcome(std::array<std::size_t, 1>{0}, label(rank), outcome);
    return epoch.await(label(0));
  }
  for (std::size_t other = 1; other < epoch.size(); ++other) {
    Promise::Outcome next = epoch.await(label(other));
    if (std::holds_alternative<rpc::Error>(outcome)) continue;
    try {
      if (const auto* error = std::get_if<rpc::Error>(&next)) throw rpc::Error(*error);
      outcome = reduction.fold(std::get<Tree>(std::move(outcome)), std::get<Tree>(std::move(next)));
    } catch (const std::exception&) {
      outcome = Trouble::current().error;
    }
  }
  if (epoch.size() == 1) return outcome;
  return epoch.send_outcome(epoch.others(), label(0), outcome).value_or(std::move(outcome));
}

Tree reduce_buckets(Epoch& epoch, Reduction& reduction, std::uint64_t ticket, Backend* backend) {
  const ReduceOp op = reduction.op == ReduceOp::kMean ? ReduceOp::kSum : reduction.op.value();
  const auto piece_bytes = static_cast<std::int64_t>(
      std::min(kPieceBytes, epoch.site().options.limits.max_message_bytes / 2));
  std::size_t index = 0;
  for (const at::TensorBase& flat : reduction.buckets.value().flats()) {
    const std::string label = fmt::format("ring/{}/{}", ticket, index++);
    const bool is_done = backend != nullptr && backend->reduce(flat, op);
    if (!is_done && epoch.size() > 1) reduce_round_ring(epoch, label, flat, op, piece_bytes);
  }
  return std::move(*reduction.buckets).finish(reduction.outline, epoch.size());
}

}  // namespace

void Reducer::start(const std::shared_ptr<Epoch>& epoch, MakeBackend make_backend) {
  const std::scoped_lock lock(mutex_);
  std::thread([this, epoch, make_backend = std::move(make_backend)]() mutable {
    try {
      run(epoch, std::exchange(make_backend, nullptr));
    } catch (const std::exception&) {
      epoch->end(Trouble::current().error.what());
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

void Reducer::run(const std::shared_ptr<Epoch>& epoch, const MakeBackend& make_backend) {
  const c10::NoGradGuard no_grad;
  std::unique_ptr<Backend> backend;
  for (std::uint64_t ticket = 0; const auto reduction = next(ticket); ++ticket) {
    if (reduction->op && make_backend && !backend) backend = make_backend(epoch);
    epoch->hold(ticket, reduction->op ? reduce_buckets(*epoch, *reduction, ticket, backend.get())
                                      : fold_at_chair(*epoch, *reduction, ticket));
  }
}

std::shared_ptr<Reduction> Reducer::next(std::uint64_t ticket) {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return is_stopped_ || queue_.contains(ticket); });
  return is_stopped_ ? nullptr : std::move(queue_.extract(ticket).mapped());
}

}  // namespace oxcart
