#include "serving/batched_function.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "codec/decoder.h"
#include "inspect/text.h"
#include "oxcart/batching/ragged_items.h"
#include "serving/worker_pool.h"
#include "state/state_store.h"

namespace oxcart {
namespace {

// A batch that is still running may keep the call alive, and must not hold up later ones.
bool leaves_queue(BatchedCall& call, Function& function, rpc::TimePoint now) {
  function.pool().assert_locked();
  if (!call.is_over(function, now)) return false;
  call.queue_state().place = nullptr;
  return true;
}

const Pickled* as_pickled_mapping(const Leaf& leaf) {
  const auto* pickled = std::get_if<Pickled>(std::get_if<Value>(&leaf));
  return pickled != nullptr && pickled->is_mapping() ? pickled : nullptr;
}

void open_pickled_mappings(Tree& arguments, const std::function<Tree(const Pickled&)>& open) {
  if (std::ranges::none_of(arguments.leaves, as_pickled_mapping)) return;
  const std::span<const TreeNode> nodes = arguments.structure.nodes();
  TreeBuilder out;
  out.rebuild(arguments.structure, 0, [&](std::size_t node) {
    if (nodes[node].kind != NodeKind::kLeaf) return false;
    Leaf& leaf = arguments.leaves[nodes[node].first_leaf];
    const Pickled* const mapping = as_pickled_mapping(leaf);
    mapping != nullptr ? out.copy(open(*mapping), 0) : out.leaf(std::move(leaf));
    return true;
  });
  arguments = std::move(out).finish();
}

}  // namespace

void Batching::validate() const {
  if (max_size < 1) {
    throw std::invalid_argument(fmt::format("max_size must be at least 1, not {}", max_size));
  }
  if (max_wait && *max_wait < rpc::Duration::zero()) {
    throw std::invalid_argument("max_wait must not be negative");
  }
  for (const auto& [path, rule] : pad) rule.validate();
  if (max_cost && (*max_cost < 1 || pad.empty())) {
    throw std::invalid_argument(
        "max_cost counts padded positions, so it needs pad, and to be at least 1");
  }
  if (sizes.empty()) return;
  const auto [smallest, largest] = std::ranges::minmax(sizes);
  if (smallest < 1) {
    throw std::invalid_argument(fmt::format("sizes must be at least 1, not {}", smallest));
  }
  if (largest < max_size) {
    throw std::invalid_argument(fmt::format(
        "the largest of sizes is {}, which cannot hold a batch of max_size {}", largest, max_size));
  }
}

BatchedFunction::BatchedFunction(Definition definition, const FunctionHost& host)
    : Function(std::move(definition), host),
      tools_(options().batch.value()),
      batching_(tools_.options),
      binder_(name(), options().signature, batching_),
      // An async handler's batches overlap, so there is always room for another.
      policy_(tools_.limits, batching_.max_wait,
              options().runs_on ? SIZE_MAX : this->pool().size()),
      splits_(name()) {
  batching_.validate();
  if (this->pool().is_actor()) policy_.keep_callers_order();
  if (sessions() != nullptr) policy_.keep_tasks_whole();
}

bool BatchedFunction::is_bulky(const rpc::Message& message) const {
  // Blocks do not count: decoding leaves them untouched.
  constexpr std::size_t kBulkyBytes = 256 << 10;
  // Opening a pickle runs Python, which the thread that reads the links must not wait for.
  return message.schema->size() + message.body.size() >= kBulkyBytes ||
         (options().open_mapping &&
          message.body.find(Pickled::kMappingPrefix) != std::string_view::npos);
}

void BatchedFunction::accept(Arrival call) {
  if (is_bulky(call.request->message())) {
    pool().enqueue([&]() OXCART_REQUIRES(pool_lock) {
      if (!call.place) call.place = pool().place(*call.request, *this, std::nullopt);
      bulky_.push_back(std::move(call));
    });
  } else {
    admit(std::move(call), binder_);
  }
}

Arrival BatchedFunction::take_bulky() {
  if (bulky_.empty()) return {};
  Arrival call = std::move(bulky_.front());
  bulky_.pop_front();
  ++being_admitted_;
  return call;
}

void BatchedFunction::admit_bulky(Arrival call) {
  Binder binder(name(), options().signature, batching_);  // No reader waits for its lock.
  admit(std::move(call), binder);
  pool().enqueue([this]() OXCART_REQUIRES(pool_lock) { --being_admitted_; });
}

// A session's call is never split, since its state would then change in parts.
void BatchedFunction::check_session_rows(const SessionTurn& turn, std::int64_t rows,
                                         const Extents& extents) const {
  if (const auto held = std::ssize(turn.rows().slots); rows != held) {
    throw BatchError(fmt::format("the call brings {} rows, but its session was opened with rows={}",
                                 rows, held));
  }
  if (rows > tools_.limits.rows_allowed(extents)) {
    throw BatchError(fmt::format(
        "the {} rows of a session's call must fit one batch, and these are past max_cost", rows));
  }
}

void BatchedFunction::admit(Arrival arrival, Binder& binder) {
  const auto refuse = [&](const rpc::Error& error) {
    arrival.turn.before_answer(*arrival.request, rpc::Clock::now());
    reject(*arrival.request, error);
  };
  CallOrder::Place& place = arrival.place;
  const Join join{batching_.mode, 0};
  std::shared_ptr<BatchedCall> call;
  std::int64_t rows = 0;
  Extents extents;
  try {
    Tree arguments = decode_arguments(arrival.request->message(), rules(), SmallArrays::kBorrowed);
    if (options().open_mapping) open_pickled_mappings(arguments, options().open_mapping);
    std::shared_ptr<const Binding> binding = binder.bind(arguments);
    rows = count_rows(arguments, join, binding->rules);
    extents = measure(arguments, join, binding->rules);
    tools_.limits.check_cost(extents);
    check_spread(arguments, rows, tools_.limits.rows_allowed(extents));
    if (arrival.turn) check_session_rows(arrival.turn, rows, extents);
    call = rpc::make_recycled<BatchedCall>(arrival, std::move(arguments), std::move(binding), rows);
  } catch (const rpc::Error& error) {
    return refuse(error);
  } catch (...) {
    return refuse(current_error(false));
  }
  const Fingerprint print = fingerprint(call->arguments(), join, call->rules());
  pool().enqueue([&]() OXCART_REQUIRES(pool_lock) {
    splits_.observe(call, print, policy_.size() > 0);
    if (place) {
      place->lane = print.whole;
    } else {
      place = pool().place(call->request(), *this, print.whole);
    }
    const CallOrder::Sequence* const sequence = place.get();
    call->queue_state() = {{}, print.whole, std::move(extents), false, std::move(place)};
    if (sequence != nullptr && sequence->is_held) {
      held_.add(*sequence, std::move(call));
    } else {
      enter(std::move(call));
    }
  });
}

void BatchedFunction::release(const CallOrder::Sequence& sequence) {
  held_.release(sequence, [this](std::shared_ptr<BatchedCall> call) {
    pool().assert_locked();
    enter(std::move(call));
  });
}

void BatchedFunction::enter(std::shared_ptr<BatchedCall> call) {
  call->queue_state().ticket = pool().admit(call->request(), call->rows());
  if (may_be_passed()) call->queue_state().place = nullptr;
  push(std::move(call));
}

void BatchedFunction::push(std::shared_ptr<BatchedCall> call) {
  BatchedCall& added = *call;
  const BatchedCall::QueueState& queue_state = added.queue_state();
  policy_.add(std::move(call), queue_state.lane, added.rows(), added.request().arrival(),
              queue_state.extents, queue_state.ticket.rank(),
              {added.request().caller_key(), added.request().deadline()});
}

void BatchedFunction::requeue_resumed() {
  paused_.release([this](std::shared_ptr<BatchedCall> call) {
    pool().assert_locked();
    push(std::move(call));
  });
}

std::unique_ptr<Job> BatchedFunction::take(rpc::TimePoint now) {
  std::optional<CallPolicy::Batch> batch = policy_.take(now, [&](const auto& call) {
    pool().assert_locked();
    if (leaves_queue(*call, *this, now)) return true;
    if (call->queue_state().is_taken || !paused_.is_for(call->request())) return false;
    paused_.add(call->request().flow(), call);
    return true;
  });
  if (!batch) return nullptr;
  for (const auto& slice : batch->slices) {
    slice.task->queue_state().ticket.redeem();
    slice.task->queue_state().is_taken = true;
    if (slice.offset + slice.rows == slice.task->rows()) slice.task->queue_state().place = nullptr;
  }
  count(*batch, now);
  std::unique_ptr<BatchJob> job =
      make_job({std::move(batch->slices), kCloseReasons.at(static_cast<std::size_t>(batch->reason)),
                splits_.take_warning()});
  job->before_answering([this, own = job.get(), run = std::move(batch->run)](bool succeeded) {
    pool().on_answering(own);
    pool().enqueue(
        [&]() OXCART_REQUIRES(pool_lock) { policy_.finish(run, rpc::Clock::now(), succeeded); });
  });
  return job;
}

std::unique_ptr<BatchJob> BatchedFunction::make_job(BatchJob::Calls calls) {
  return std::make_unique<BatchJob>(shared_from_this(), tools_, std::move(calls));
}

void BatchedFunction::count(const CallPolicy::Batch& batch, rpc::TimePoint now) {
  Meter::Batch counted(meter(), batch.rows, batch.reason);
  for (const auto& slice : batch.slices) {
    if (slice.offset == 0) counted.count_wait(now - slice.task->request().arrival());
  }
}

void BatchedFunction::drop_unwanted(rpc::TimePoint now) {
  const auto is_over = [&](const auto& call) { return leaves_queue(*call, *this, now); };
  policy_.remove_if(is_over);
  paused_.remove_if(is_over);
  held_.remove_if(is_over);
  std::erase_if(bulky_, [&](const Arrival& call) { return drop_if_unwanted(*call.request, now); });
}

void BatchedFunction::fail_all(const rpc::Error& error) {
  const auto fail = [&](const auto& call) {
    call->fail(*this, error);
    return true;
  };
  policy_.remove_if(fail);
  paused_.remove_if(fail);
  held_.remove_if(fail);
  for (const Arrival& call : std::exchange(bulky_, {})) reject(*call.request, error);
}

}  // namespace oxcart
