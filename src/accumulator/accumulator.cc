#include "oxcart/accumulator.h"

#include <c10/core/GradMode.h>
#include <fmt/format.h>

#include <chrono>
#include <stdexcept>

#include "accumulator/gradient_sum.h"
#include "accumulator/roll_call.h"
#include "groups/membership.h"

namespace oxcart {
namespace {

// A member that is short of samples gives a roll call so long, once, before it goes back to work.
constexpr rpc::Duration kGlance = std::chrono::milliseconds(100);

bool is_passing(const rpc::Error& error) {
  return error.kind() == rpc::ErrorKind::kGroupChanged || error.kind() == rpc::ErrorKind::kTimeout;
}

}  // namespace

class Accumulator::Impl {
 public:
  Impl(std::shared_ptr<Membership> group, std::shared_ptr<Learner> learner,
       AccumulatorOptions options)
      : group_(std::move(group)),
        learner_(std::move(learner)),
        options_(std::move(options)),
        key_("oxcart/accumulator/" + options_.key),
        owner_(group_->take_key(key_)) {}

  bool step(std::int64_t count, rpc::Interrupt interrupt) {
    if (count < 0) throw std::invalid_argument("samples cannot be negative");
    begin_call(interrupt);
    gradients_.take(learner_->parameters(), count);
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
    gradients_ = {};
    round_.reset();
    start_afresh("a member has loaded a checkpoint");
  }

  std::int64_t version = 0;
  std::int64_t samples = 0;

 private:
  struct Round {
    TreeFuture total;
    GradientSum own;
  };

  void begin_call(rpc::Interrupt interrupt) {
    group_->find_epoch(1);
    if (!group_->owns_key(key_, owner_)) {
      throw rpc::Error(rpc::ErrorKind::kOther,
                       "a newer Accumulator on this group has taken this one's place; to use both, "
                       "give each a key");
    }
    interrupt_ = interrupt;
    deadline_ = rpc::after(rpc::Clock::now(), group_->site().options.timeout);
    has_applied_ = false;
  }

  void advance() {
    if (round_) {
      if (options_.overlap && !round_->total.done() && is_in_step() && !is_full()) return;
      finish_round();
      if (has_applied_ && !options_.overlap) return;
    }
    // The caller must see each step before a joiner is given the state, for its scheduler's sake.
    if (!is_in_step() && (has_applied_ || !call_roll())) return;
    if (!is_full()) return;
    start_round();
    if (!options_.overlap) finish_round();
  }

  bool is_in_step() const { return epoch_ && !epoch_->is_over() && !roll_call_; }

  // The next roll call mends whatever has left this member unlike the others.
  void start_afresh(const std::string& reason) {
    if (epoch_) epoch_->end(reason);
    epoch_.reset();
    roll_call_.reset();
  }

  // Returns false if the others have yet to answer, and this member has other things to do.
  bool call_roll() {
    const bool must_wait = gradients_.samples() >= options_.batch_size.value_or(0);
    // A little past the deadline, so that the chair gets to say who is late.
    rpc::TimePoint until = must_wait ? rpc::after(deadline_, 10 * kGlance) : rpc::TimePoint{};
    if (!epoch_ || epoch_->is_over()) {
      roll_call_.reset();
      epoch_.reset();
      const auto epoch =
          must_wait ? group_->await_epoch(1, deadline_, interrupt_) : group_->find_epoch(1);
      if (!epoch) return false;
      roll_call_.emplace(epoch, key_, *learner_, version, gradients_.samples(), is_new_);
      epoch_ = epoch;
      rounds_ = 0;
      until = std::max(until, rpc::Clock::now() + kGlance);
    }
    std::optional<RollCall::Result> result = advance_roll_call(until);
    if (!result && must_wait) {
      throw rpc::Error(rpc::ErrorKind::kTimeout, "the group has yet to give this member its state");
    }
    if (!result) return false;
    if (!result->samples.contains(epoch_->rank())) gradients_ = {};
    version = result->version;
    unreported_ = std::move(result->samples);
    roll_call_.reset();
    is_new_ = false;
    return true;
  }

  std::optional<RollCall::Result> advance_roll_call(rpc::TimePoint until) {
    try {
      return roll_call_->advance(until, interrupt_);
    } catch (const rpc::Error& error) {
      // All members get a verdict, and try again together.
      if (!is_passing(error) && error.kind() != rpc::ErrorKind::kBatch) start_afresh(error.what());
      roll_call_.reset();
      epoch_.reset();
      throw;
    } catch (const std::exception& error) {
      start_afresh(fmt::format("a member could not pass or load the state: {}", error.what()));
      throw;
    }
  }

  bool is_full() {
    if (!options_.batch_size) return true;
    unreported_[epoch_->rank()] = gradients_.samples();
    const TreeFuture total = epoch_->count(key_, rounds_, std::exchange(unreported_, {}));
    total.wait(rpc::kNever, interrupt_);
    return std::get<std::int64_t>(std::get<Value>(total.result().leaves[0])) >= options_.batch_size;
  }

  void start_round() {
    const auto reduction =
        Reduction::of(key_, gradients_.to_tree(learner_->parameters()), ReduceOp::kSum);
    reduction->deadline = rpc::after(rpc::Clock::now(), group_->site().options.timeout);
    round_ = {epoch_->reduce(reduction), std::exchange(gradients_, {})};
    ++rounds_;
  }

  void finish_round() {
    round_->total.wait(rpc::kNever, interrupt_);
    Round round = *std::exchange(round_, std::nullopt);
    Tree total;
    try {
      total = round.total.result();
    } catch (const rpc::Error&) {
      gradients_.merge(std::move(round.own));
      throw;
    }
    round.own = {};
    apply(total);
  }

  void apply(const Tree& total) {
    const NamedParameters parameters = learner_->parameters();
    GradientSum::clear(parameters);
    try {
      const std::int64_t count = GradientSum::hand_out(total, parameters);
      if (count == 0) return;
      learner_->apply();
      samples = count;
    } catch (...) {
      GradientSum::clear(parameters);
      is_new_ = true;
      start_afresh("a member could not apply a step");
      throw;
    }
    GradientSum::clear(parameters);
    ++version;
    has_applied_ = true;
  }

  const std::shared_ptr<Membership> group_;
  const std::shared_ptr<Learner> learner_;
  const AccumulatorOptions options_;
  const std::string key_;
  const std::uint64_t owner_;

  bool is_new_ = true;
  GradientSum gradients_;
  std::optional<Round> round_;

  std::shared_ptr<Epoch> epoch_;  // Whose roll call has begun.
  std::optional<RollCall> roll_call_;
  std::uint64_t rounds_ = 0;  // Begun in that epoch.
  std::map<std::size_t, std::int64_t> unreported_;

  // Of the call in progress.
  rpc::Interrupt interrupt_ = nullptr;
  rpc::TimePoint deadline_;
  bool has_applied_ = false;
};

Accumulator::Accumulator(const Group& group, std::shared_ptr<Learner> learner,
                         AccumulatorOptions options) {
  if (options.batch_size.value_or(1) < 1)
    throw std::invalid_argument("batch_size must be positive");
  impl_ = std::make_unique<Impl>(group.membership_, std::move(learner), std::move(options));
}

Accumulator::Accumulator(Accumulator&&) noexcept = default;
Accumulator::~Accumulator() = default;

bool Accumulator::step(std::int64_t samples, rpc::Interrupt interrupt) {
  const c10::NoGradGuard no_grad;
  return impl_->step(samples, interrupt);
}

bool Accumulator::flush(rpc::Interrupt interrupt) {
  const c10::NoGradGuard no_grad;
  return impl_->flush(interrupt);
}

void Accumulator::restore(std::int64_t version) { impl_->restore(version); }

std::int64_t Accumulator::version() const { return impl_->version; }

std::int64_t Accumulator::samples() const { return impl_->samples; }

}  // namespace oxcart
