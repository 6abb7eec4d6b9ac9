#include "oxcart/accumulator.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <optional>
#include <stdexcept>
#include <utility>
#include <variant>
#include <vector>

#include "accumulator/round.h"
#include "accumulator/state_sync.h"
#include "groups/group_service.h"
#include "oxcart/base/mutex.h"
#include "oxcart/base/scope_exit.h"

namespace oxcart {
namespace {

// The longest wait for state sync by a member that is short of samples, and has work to go back to.
constexpr rpc::Duration kShortSyncWait = std::chrono::milliseconds(100);
// The same, if its samples would do once the others have brought theirs.
constexpr rpc::Duration kLongSyncWait = std::chrono::seconds(1);

bool is_transient(const rpc::Error& error) {
  return error.kind() == rpc::ErrorKind::kGroupChanged || error.kind() == rpc::ErrorKind::kTimeout;
}

}  // namespace

// In each epoch a member goes from `Unsynced` through `StateSync` to `Gathering`, and then back and
// forth between that and `Reducing`. Once the epoch is over, it starts again.
class Accumulator::Impl {
 public:
  Impl(std::shared_ptr<GroupService> group, std::shared_ptr<detail::ArrayLearner> learner,
       AccumulatorOptions options)
      : group_(std::move(group)),
        learner_(std::move(learner)),
        options_(std::move(options)),
        key_("oxcart/accumulator/" + options_.key),
        owner_(group_->take_key(key_)) {
    shared_buffers_.reset(learner_->buffer_arrays());
  }

  bool step(std::int64_t count, const StepOptions& options, rpc::Interrupt interrupt) {
    if (count < 0) throw std::invalid_argument("samples cannot be negative");
    return run_call(interrupt, [&] {
      take(count, options);
      advance_in_time();
    });
  }

  bool flush(rpc::Interrupt interrupt) {
    return run_call(interrupt, [this] {
      try {
        if (is<Reducing>()) finish_round();
      } catch (const rpc::Error& error) {
        if (error.kind() != rpc::ErrorKind::kGroupChanged) throw;
      }
    });
  }

  void restore(std::int64_t restored) {
    version = restored;
    origin_ = StateOrigin::kOutside;
    own_ = {};
    end_epoch("a member has loaded a checkpoint");
    shared_buffers_.reset(learner_->buffer_arrays());
  }

  Tree last_metrics() const {
    const Lock lock(metrics_mutex_);
    return metrics_.result();
  }

  // A thread that logs these, or the metrics, need not be the one that steps.
  std::atomic<std::int64_t> version{0};
  std::atomic<std::int64_t> samples{0};
  std::atomic<std::int64_t> skipped{0};

 private:
  // It has no epoch.
  struct Unsynced {};
  // It has the group's state, and adds to the batch of the next round.
  struct Gathering {
    bool is_retry = false;  // The last round was not applied, so all still hold its samples.
    std::map<std::size_t, std::int64_t> unreported{};  // The samples that state sync told of.
  };
  // A round is under way. With `overlap`, the next batch is gathered meanwhile.
  struct Reducing {
    Round round;
    Contribution own;  // To take back if the round is not applied.
  };

  // What the last call of `step` brought.
  struct Share {
    std::int64_t samples = 0;
    std::int64_t samples_before = 0;
    double loss_scale = 1;
  };

  // The call of `step` or `flush` that is in progress.
  struct CallState {
    rpc::Interrupt interrupt = nullptr;
    rpc::TimePoint deadline{};
    bool has_applied = false;
    std::optional<std::int64_t> told_to_go_on_with{};  // The samples held then, in this epoch.
    std::vector<detail::Parameter> parameters{};
    ArraysByName buffers{};
  };

  template <typename State>
  bool is() const {
    return std::holds_alternative<State>(state_);
  }

  // Returns whether `work` has applied a step.
  bool run_call(rpc::Interrupt interrupt, FunctionRef<void()> work) {
    group_->find_epoch(1);
    if (!group_->owns_key(key_, owner_)) {
      throw rpc::Error(rpc::ErrorKind::kOther,
                       "a newer Accumulator on this group has taken this one's place; to use both, "
                       "give each a key");
    }
    const ScopeExit forget([this] { call_ = {}; });
    call_ = {interrupt, rpc::after(rpc::Clock::now(), group_->peer_context().options.timeout)};
    learner_->run_accumulator_call([&] {
      look_at_model();
      work();
    });
    return call_.has_applied;
  }

  // The learner's own code may have given its parameters and buffers other memory.
  void look_at_model() {
    call_.parameters = learner_->parameter_arrays();
    call_.buffers = learner_->buffer_arrays();
  }

  void write_buffers(const ArraysByName& values) {
    const ArraysByName writes = values_to_write(call_.buffers, values);
    if (!writes.empty()) learner_->write_buffers(writes);
  }

  void take(std::int64_t count, const StepOptions& options) {
    if (options.metrics) {
      own_.metrics = own_.metrics.merged(MetricMeans::of(*options.metrics, count));
    }
    own_.gradients.add(call_.parameters, learner_->take_gradients(options_.sparse), options_.sparse,
                       count, options.loss_scale, pool_);
    share_ = {count, share_.samples, options.loss_scale};
    // The batch that spoils a step must not spoil running statistics for good.
    if (shared_buffers_.has_overflowed(call_.buffers) && !own_.gradients.is_finite()) {
      write_buffers(shared_buffers_.agreed());
      look_at_model();
    }
  }

  void advance_in_time() {
    while (true) {
      try {
        return advance();
      } catch (const rpc::Error& error) {
        if (!is_transient(error)) throw;
        if (call_.has_applied) return;
        if (rpc::Clock::now() < call_.deadline) continue;
        throw rpc::Error(rpc::ErrorKind::kTimeout,
                         fmt::format("no step could be taken in time: {}", error.what()));
      }
    }
  }

  void advance() {
    if (const auto* reducing = std::get_if<Reducing>(&state_)) {
      if (options_.overlap && !reducing->round.future().done() && !epoch_->is_over() &&
          !is_batch_full()) {
        return;
      }
      if (finish_round()) {
        if (!options_.overlap) return;
        look_at_model();
      }
    }
    if (epoch_ && epoch_->is_over()) forget_epoch();
    // The caller must see each step before a joiner is given the state, for its scheduler's sake.
    if (!is<Gathering>() && (call_.has_applied || !sync_state())) return;
    while (is_batch_full()) {
      start_round();
      if (options_.overlap || finish_round() || !options_.batch_size) return;
    }
  }

  void forget_epoch() {
    state_.emplace<Unsynced>();
    epoch_.reset();
    call_.told_to_go_on_with.reset();
  }

  // The next epoch's state sync mends whatever has left this member unlike the others.
  void end_epoch(const std::string& reason) {
    if (epoch_) epoch_->end(reason);
    forget_epoch();
  }

  // Returns false if the others have yet to answer, and this member has other things to do.
  bool sync_state() {
    bool must_wait = has_part_of_batch(1);
    rpc::TimePoint until{};
    if (is<Unsynced>()) {
      auto epoch = has_part_of_batch(group_->expected_size())
                       ? group_->await_epoch(1, call_.deadline, call_.interrupt)
                       : group_->find_epoch(1);
      if (!epoch) return false;
      rounds_ = 0;
      const bool is_due = !must_wait && is_told_to_join(*epoch);
      const StateSync::MemberState own =
          StateSync::member_state(*learner_, call_.parameters, version, own_.gradients.samples(),
                                  share_.loss_scale, origin_);
      state_.emplace<StateSync>(StateSync(epoch, key_, *learner_, own));
      epoch_ = std::move(epoch);
      until = rpc::Clock::now() + (is_due ? kLongSyncWait : kShortSyncWait);
    } else if (!must_wait) {
      must_wait = is_told_to_join(*epoch_);
    }
    // A little past the deadline, so that the coordinator gets to say who is late.
    if (must_wait) until = std::max(until, rpc::after(call_.deadline, kLongSyncWait));
    advance_state_sync(until);
    if (must_wait && !is<Gathering>()) {
      throw rpc::Error(rpc::ErrorKind::kTimeout, "the group has yet to give this member its state");
    }
    return is<Gathering>();
  }

  bool has_part_of_batch(std::size_t parts) const {
    const std::int64_t size = options_.batch_size.value_or(0);
    return size == 0 || own_.gradients.samples() > (size - 1) / static_cast<std::int64_t>(parts);
  }

  void advance_state_sync(rpc::TimePoint until) {
    try {
      auto result = std::get<StateSync>(state_).advance(until, call_.interrupt);
      if (result) finish_state_sync(std::move(*result));
    } catch (const rpc::Error& error) {
      // These errors reach all members, which then try again together.
      if (!is_transient(error) && error.kind() != rpc::ErrorKind::kBatch) end_epoch(error.what());
      forget_epoch();
      throw;
    } catch (const std::exception& error) {
      end_epoch(fmt::format("a member could not pass or load the state: {}", error.what()));
      throw;
    }
  }

  void finish_state_sync(StateSync::Result result) {
    if (!result.samples.contains(epoch_->rank())) own_ = {};
    if (result.state) {
      // A member that keeps its gradients keeps what their batches did to its buffers.
      const ArraysByName changes =
          own_.gradients.samples() > 0 ? shared_buffers_.changes(call_.buffers) : ArraysByName{};
      learner_->load(*result.state);
      look_at_model();
      shared_buffers_.reset(call_.buffers);
      write_buffers(changes);
      look_at_model();
    }
    shared_buffers_.send_all_next();
    version = result.version;
    origin_ = StateOrigin::kGroup;
    state_.emplace<Gathering>(Gathering{.unreported = std::move(result.samples)});
  }

  bool is_batch_full() {
    if (!options_.batch_size) return true;
    if (epoch_->is_extended()) return is_told_to_join(*epoch_);
    std::map<std::size_t, std::int64_t> held;
    if (auto* gathering = std::get_if<Gathering>(&state_)) held.swap(gathering->unreported);
    held[epoch_->rank()] = own_.gradients.samples();
    return answer_to(epoch_->count(key_, rounds_, held)) >= options_.batch_size;
  }

  bool is_told_to_join(EpochHandle& epoch) {
    // The others now count on this member's next share, so a second answer would come too early.
    if (call_.told_to_go_on_with == own_.gradients.samples()) return false;
    const auto* gathering = std::get_if<Gathering>(&state_);
    const ShareReport report{
        .round = rounds_,
        .batch_size = options_.batch_size.value(),
        .held = own_.gradients.samples(),
        .share = share_.samples,
        .is_steady = share_.samples == share_.samples_before,
        .is_retry = gathering != nullptr && gathering->is_retry && !options_.overlap};
    if (answer_to(epoch.report_share(key_, report)) != 0) return true;
    call_.told_to_go_on_with = report.held;
    return false;
  }

  std::int64_t answer_to(const TreeFuture& question) const {
    question.wait(rpc::kNever, call_.interrupt);
    return from_tree<std::int64_t>(question.result());
  }

  void start_round() {
    const bool is_extended = epoch_->is_extended();
    if (!is_extended && !own_.gradients.is_finite()) {
      own_ = {};  // A member of the first release would apply it.
      skip_step();
    }
    Round round(*epoch_, key_, own_.gradients.to_tree(call_.parameters, options_.sparse), own_,
                is_extended ? shared_buffers_.contribution(call_.buffers) : ArraysByName{},
                options_.batch_size.value_or(1), pool_);
    state_.emplace<Reducing>(Reducing{std::move(round), std::exchange(own_, {})});
    ++rounds_;
  }

  // Returns false if the round was short of samples.
  bool finish_round() {
    std::get<Reducing>(state_).round.future().wait(rpc::kNever, call_.interrupt);
    Reducing finished = std::get<Reducing>(std::move(state_));
    bool& is_retry = state_.emplace<Gathering>(Gathering{.is_retry = true}).is_retry;
    std::optional<Round::Total> total;
    try {
      total = finished.round.total();
    } catch (const rpc::Error& error) {
      // The metrics may be what the members disagree on.
      if (error.kind() == rpc::ErrorKind::kBatch) finished.own.metrics = {};
      take_back(std::move(finished.own));
      throw;
    }
    if (!total) {
      take_back(std::move(finished.own));
      return false;
    }
    is_retry = false;
    finished.own = {};
    apply(*total, finished.round.buffers());
    return true;
  }

  void take_back(Contribution earlier) {
    own_.gradients.merge(std::move(earlier.gradients));
    own_.metrics = earlier.metrics.merged(own_.metrics);
  }

  void apply(const Round::Total& total, const ArraysByName& sent_buffers) {
    const std::int64_t count = GradientSum::samples_in(total.gradients);
    try {
      write_buffers(
          shared_buffers_.adopt(call_.buffers, sent_buffers, total.attachment.buffers, count));
      const detail::GradientsByName means =
          mean_gradients(total.gradients, total.attachment.sparse, call_.parameters);
      learner_->set_gradients(means);
      if (are_finite(means)) {
        learner_->apply();
        samples = count;
        ++version;
        call_.has_applied = true;
        const Lock lock(metrics_mutex_);
        metrics_ = total.attachment.metrics;
      } else {
        skip_step();
      }
    } catch (...) {
      origin_ = StateOrigin::kOutside;
      end_epoch("a member could not apply a step");
      learner_->set_gradients({});
      throw;
    }
    learner_->set_gradients({});
  }

  void skip_step() {
    ++skipped;
    group_->peer_context().log(rpc::LogLevel::kInfo,
                               "'{}' stays at version {}: a gradient is not finite", key_,
                               version.load());
    learner_->skip();
  }

  const std::shared_ptr<GroupService> group_;
  const std::shared_ptr<detail::ArrayLearner> learner_;
  const AccumulatorOptions options_;
  const std::string key_;
  const std::uint64_t owner_;

  std::variant<Unsynced, StateSync, Gathering, Reducing> state_;
  std::shared_ptr<EpochHandle> epoch_;  // Null while `Unsynced`.
  std::uint64_t rounds_ = 0;            // Begun in that epoch.

  StateOrigin origin_ = StateOrigin::kOutside;
  BufferPool pool_;  // For the sums and their buckets, which each step needs anew.
  Contribution own_;
  SharedBuffers shared_buffers_;
  Share share_;
  CallState call_;

  mutable Mutex metrics_mutex_;
  MetricMeans metrics_ OXCART_GUARDED_BY(metrics_mutex_);
};

Accumulator::Accumulator(const Group& group, std::shared_ptr<detail::ArrayLearner> learner,
                         AccumulatorOptions options) {
  if (!learner) throw std::invalid_argument("an Accumulator needs a learner, not null");
  if (options.batch_size.value_or(1) < 1) {
    throw std::invalid_argument("batch_size must be positive");
  }
  impl_ = std::make_unique<Impl>(group.membership_, std::move(learner), std::move(options));
}

Accumulator::Accumulator(Accumulator&&) noexcept = default;
Accumulator::~Accumulator() = default;

bool Accumulator::step(std::int64_t samples, rpc::Interrupt interrupt) {
  return step(samples, StepOptions{}, interrupt);
}

bool Accumulator::step(std::int64_t samples, const StepOptions& options, rpc::Interrupt interrupt) {
  return impl_->step(samples, options, interrupt);
}

bool Accumulator::flush(rpc::Interrupt interrupt) { return impl_->flush(interrupt); }

void Accumulator::restore(std::int64_t version) { impl_->restore(version); }

std::int64_t Accumulator::version() const { return impl_->version; }

std::int64_t Accumulator::samples() const { return impl_->samples; }

Tree Accumulator::metrics() const { return impl_->last_metrics(); }

std::int64_t Accumulator::skipped() const { return impl_->skipped; }

}  // namespace oxcart
