#include "oxcart/accumulator.h"

#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <fmt/format.h>

#include <chrono>
#include <mutex>
#include <stdexcept>

#include "accumulator/round.h"
#include "accumulator/state_sync.h"
#include "groups/group_service.h"
#include "oxcart/tree/torch_bridge.h"

namespace oxcart {
namespace {

// A member that is short of samples gives a roll call so long, once, before it goes back to work.
constexpr rpc::Duration kGlance = std::chrono::milliseconds(100);
// Or so long, if its share would do once the others come.
constexpr rpc::Duration kLongGlance = std::chrono::seconds(1);

bool is_passing(const rpc::Error& error) {
  return error.kind() == rpc::ErrorKind::kGroupChanged || error.kind() == rpc::ErrorKind::kTimeout;
}

// What is made under the caller's inference mode could not be updated by a later step.
struct PlainMode {
  c10::InferenceMode no_inference{false};
  c10::NoGradGuard no_grad;
};

}  // namespace

class Accumulator::Impl {
 public:
  Impl(std::shared_ptr<GroupService> group, std::shared_ptr<Learner> learner,
       AccumulatorOptions options)
      : group_(std::move(group)),
        learner_(std::move(learner)),
        options_(std::move(options)),
        key_("oxcart/accumulator/" + options_.key),
        owner_(group_->take_key(key_)) {
    shared_buffers_.reset(learner_->buffers());
  }

  bool step(std::int64_t count, const StepOptions& options, rpc::Interrupt interrupt) {
    if (count < 0) throw std::invalid_argument("samples cannot be negative");
    begin_call(interrupt);
    take(count, options);
    while (true) {
      try {
        advance();
        return has_applied_;
      } catch (const rpc::Error& error) {
        if (!is_passing(error)) throw;
        if (has_applied_) return true;
        if (rpc::Clock::now() < deadline_) continue;
        throw rpc::Error(rpc::ErrorKind::kTimeout,
                         fmt::format("no step could be taken in time: {}", error.what()));
      }
    }
  }

  bool flush(rpc::Interrupt interrupt) {
    begin_call(interrupt);
    try {
      if (round_) finish_round();
    } catch (const rpc::Error& error) {
      if (error.kind() != rpc::ErrorKind::kGroupChanged) throw;
    }
    return has_applied_;
  }

  void restore(std::int64_t restored) {
    version = restored;
    is_new_ = true;
    own_ = {};
    round_.reset();
    shared_buffers_.reset(learner_->buffers());
    start_afresh("a member has loaded a checkpoint");
  }

  Tree last_metrics() const {
    const std::scoped_lock lock(metrics_mutex_);
    return metrics_.result();
  }

  std::int64_t version = 0;
  std::int64_t samples = 0;
  std::int64_t skipped = 0;

 private:
  struct OpenRound {
    Round round;
    Contribution own;  // To take back if the round is not applied.
  };

  void begin_call(rpc::Interrupt interrupt) {
    group_->find_epoch(1);
    if (!group_->owns_key(key_, owner_)) {
      throw rpc::Error(rpc::ErrorKind::kOther,
                       "a newer Accumulator on this group has taken this one's place; to use both, "
                       "give each a key");
    }
    interrupt_ = interrupt;
    deadline_ = rpc::after(rpc::Clock::now(), group_->peer_context().options.timeout);
    has_applied_ = false;
    parameters_ = learner_->parameters();
    buffers_ = learner_->buffers();
  }

  void take(std::int64_t count, const StepOptions& options) {
    if (options.metrics)
      own_.metrics = own_.metrics.merged(MetricMeans::of(*options.metrics, count));
    own_.gradients.take(parameters_, options_.sparse, count, options.loss_scale);
    loss_scale_ = options.loss_scale;
    is_steady_ = std::exchange(share_, count) == count;
    // The batch that spoils a step must not spoil running statistics for good.
    if (shared_buffers_.has_overflowed(buffers_) && !own_.gradients.is_finite()) {
      shared_buffers_.roll_back(buffers_);
    }
  }

  void advance() {
    if (round_) {
      if (options_.overlap && !round_->round.future().done() && is_in_step() && !is_full()) return;
      if (finish_round() && !options_.overlap) return;
    }
    // The caller must see each step before a joiner is given the state, for its scheduler's sake.
    if (!is_in_step() && (has_applied_ || !call_roll())) return;
    while (is_full()) {
      start_round();
      if (options_.overlap || finish_round() || !options_.batch_size) return;
    }
  }

  bool is_in_step() const { return epoch_ && !epoch_->is_over() && !state_sync_; }

  // The next roll call mends whatever has left this member unlike the others.
  void start_afresh(const std::string& reason) {
    if (epoch_) epoch_->end(reason);
    epoch_.reset();
    state_sync_.reset();
  }

  // Returns false if the others have yet to answer, and this member has other things to do.
  bool call_roll() {
    bool must_wait = has_part_of_batch(1);
    rpc::TimePoint until{};
    if (!epoch_ || epoch_->is_over()) {
      state_sync_.reset();
      epoch_.reset();
      const auto epoch = has_part_of_batch(group_->expected_size())
                             ? group_->await_epoch(1, deadline_, interrupt_)
                             : group_->find_epoch(1);
      if (!epoch) return false;
      rounds_ = 0;
      const bool is_due = !must_wait && is_told_to_join(*epoch);
      state_sync_.emplace(epoch, key_, *learner_, version, own_.gradients.samples(), loss_scale_,
                          is_new_);
      epoch_ = epoch;
      until = rpc::Clock::now() + (is_due ? kLongGlance : kGlance);
    } else if (!must_wait) {
      must_wait = is_told_to_join(*epoch_);
    }
    // A little past the deadline, so that the coordinator gets to say who is late.
    if (must_wait) until = std::max(until, rpc::after(deadline_, kLongGlance));
    const bool is_over = advance_state_sync(until);
    if (!is_over && must_wait) {
      throw rpc::Error(rpc::ErrorKind::kTimeout, "the group has yet to give this member its state");
    }
    return is_over;
  }

  bool has_part_of_batch(std::size_t parts) const {
    const std::int64_t size = options_.batch_size.value_or(0);
    return size == 0 || own_.gradients.samples() > (size - 1) / static_cast<std::int64_t>(parts);
  }

  bool advance_state_sync(rpc::TimePoint until) {
    try {
      std::optional<StateSync::Result> result = state_sync_->advance(until, interrupt_);
      if (result) end_state_sync(std::move(*result));
      return result.has_value();
    } catch (const rpc::Error& error) {
      // All members get a verdict, and try again together.
      if (!is_passing(error) && error.kind() != rpc::ErrorKind::kBatch) start_afresh(error.what());
      state_sync_.reset();
      epoch_.reset();
      throw;
    } catch (const std::exception& error) {
      start_afresh(fmt::format("a member could not pass or load the state: {}", error.what()));
      throw;
    }
  }

  void end_state_sync(StateSync::Result result) {
    if (!result.samples.contains(epoch_->rank())) own_ = {};
    if (result.state) {
      // A member that keeps its gradients keeps what their batches did to its buffers.
      const TensorsByName changes =
          own_.gradients.samples() > 0 ? shared_buffers_.changes(buffers_) : TensorsByName{};
      learner_->load(*result.state);
      parameters_ = learner_->parameters();
      buffers_ = learner_->buffers();
      shared_buffers_.reset(buffers_);
      SharedBuffers::overwrite(buffers_, changes);
    }
    shared_buffers_.distrust();
    version = result.version;
    unreported_ = std::move(result.samples);
    state_sync_.reset();
    is_new_ = false;
  }

  bool is_full() {
    if (!options_.batch_size) return true;
    if (epoch_->is_extended()) return is_told_to_join(*epoch_);
    unreported_[epoch_->rank()] = own_.gradients.samples();
    return answer_to(epoch_->count(key_, rounds_, std::exchange(unreported_, {}))) >=
           options_.batch_size;
  }

  bool is_told_to_join(EpochHandle& epoch) {
    const ShareReport report{
        rounds_,    options_.batch_size.value(),   own_.gradients.samples(), share_,
        is_steady_, is_retry_ && !options_.overlap};
    return answer_to(epoch.report_share(key_, report)) != 0;
  }

  std::int64_t answer_to(const TreeFuture& question) const {
    question.wait(rpc::kNever, interrupt_);
    return from_tree<std::int64_t>(question.result());
  }

  void start_round() {
    const bool is_extended = epoch_->is_extended();
    if (!is_extended && !own_.gradients.is_finite()) {
      own_ = {};  // A member of the first release would apply it.
      note_skip();
    }
    Round round(*epoch_, key_, own_.gradients.to_tree(parameters_, options_.sparse), own_,
                is_extended ? shared_buffers_.contribution(buffers_) : TensorsByName{},
                options_.batch_size.value_or(1));
    round_ = {std::move(round), std::exchange(own_, {})};
    ++rounds_;
  }

  // Returns false if the round was short of samples.
  bool finish_round() {
    round_->round.future().wait(rpc::kNever, interrupt_);
    OpenRound open = *std::exchange(round_, std::nullopt);
    std::optional<Round::Total> total;
    is_retry_ = true;
    try {
      total = open.round.total();
    } catch (const rpc::Error& error) {
      if (error.kind() == rpc::ErrorKind::kBatch) open.own.metrics = {};  // They may be the cause.
      take_back(std::move(open.own));
      throw;
    }
    if (!total) {
      take_back(std::move(open.own));
      return false;
    }
    is_retry_ = false;
    open.own = {};
    apply(*total, open.round.buffers());
    return true;
  }

  void take_back(Contribution earlier) {
    own_.gradients.merge(std::move(earlier.gradients));
    own_.metrics = earlier.metrics.merged(own_.metrics);
  }

  void apply(const Round::Total& total, const TensorsByName& sent_buffers) {
    const std::int64_t count = GradientSum::samples_in(total.gradients);
    GradientSum::clear(parameters_);
    try {
      shared_buffers_.adopt(buffers_, sent_buffers, total.attachment.buffers, count);
      if (GradientSum::hand_out(total.gradients, total.attachment.sparse, parameters_)) {
        learner_->apply();
        ++version;
        samples = count;
        has_applied_ = true;
        const std::scoped_lock lock(metrics_mutex_);
        metrics_ = total.attachment.metrics;
      } else {
        note_skip();
      }
    } catch (...) {
      GradientSum::clear(parameters_);
      is_new_ = true;
      start_afresh("a member could not apply a step");
      throw;
    }
    GradientSum::clear(parameters_);
  }

  void note_skip() {
    ++skipped;
    group_->peer_context().log(rpc::LogLevel::kInfo,
                               "'{}' stays at version {}: a gradient is not finite", key_, version);
    learner_->skip();
  }

  const std::shared_ptr<GroupService> group_;
  const std::shared_ptr<Learner> learner_;
  const AccumulatorOptions options_;
  const std::string key_;
  const std::uint64_t owner_;

  bool is_new_ = true;
  Contribution own_;
  SharedBuffers shared_buffers_;
  std::optional<OpenRound> round_;

  mutable std::mutex metrics_mutex_;  // A thread that logs them need not be the one that steps.
  MetricMeans metrics_;

  // Of the last call of `step`.
  std::int64_t share_ = 0;
  bool is_steady_ = false;
  double loss_scale_ = 1;

  std::shared_ptr<EpochHandle> epoch_;  // Whose roll call has begun.
  std::optional<StateSync> state_sync_;
  std::uint64_t rounds_ = 0;  // Begun in that epoch.
  bool is_retry_ = false;     // The last of them was not applied.
  std::map<std::size_t, std::int64_t> unreported_;

  // Of the call in progress.
  rpc::Interrupt interrupt_ = nullptr;
  rpc::TimePoint deadline_;
  bool has_applied_ = false;
  NamedParameters parameters_;
  NamedParameters buffers_;
};

Accumulator::Accumulator(const Group& group, std::shared_ptr<Learner> learner,
                         AccumulatorOptions options) {
  if (options.batch_size.value_or(1) < 1)
    throw std::invalid_argument("batch_size must be positive");
  const PlainMode mode;
  impl_ = std::make_unique<Impl>(group.membership_, std::move(learner), std::move(options));
}

Accumulator::Accumulator(Accumulator&&) noexcept = default;
Accumulator::~Accumulator() = default;

bool Accumulator::step(std::int64_t samples, rpc::Interrupt interrupt) {
  return step(samples, StepOptions{}, interrupt);
}

bool Accumulator::step(std::int64_t samples, const StepOptions& options, rpc::Interrupt interrupt) {
  const PlainMode mode;
  return impl_->step(samples, options, interrupt);
}

bool Accumulator::flush(rpc::Interrupt interrupt) {
  const PlainMode mode;
  return impl_->flush(interrupt);
}

void Accumulator::restore(std::int64_t version) {
  const PlainMode mode;
  impl_->restore(version);
}

std::int64_t Accumulator::version() const { return impl_->version; }

std::int64_t Accumulator::samples() const { return impl_->samples; }

Tree Accumulator::metrics() const { return impl_->last_metrics(); }

std::int64_t Accumulator::skipped() const { return impl_->skipped; }

}  // namespace oxcart
