#include "link/link.h"

#include <fmt/format.h>

#include <algorithm>
#include <mutex>
#include <utility>

#include "link/streaming_call.h"

namespace oxcart::rpc {
namespace {

using State = LinkProtocol::State;

// Notices hold no credit, so a link with more bytes of them than this is not read until the next
// sweep.
std::uint64_t notice_share(const NodeState& node_state) {
  constexpr std::uint64_t kPartOfBudget = 16;
  const std::uint64_t streams = std::max<std::int64_t>(node_state.streams.load(), 1);
  return std::max(kMaxUngrantedBytes,
                  node_state.options.limits.max_total_queued_bytes / kPartOfBudget / streams);
}

}  // namespace

Link::Link(std::shared_ptr<NodeState> node_state, std::string name)
    : Destination(std::move(node_state), std::move(name)),
      protocol_(name_, node_state_->options.limits, random_first_id(),
                node_state_->supervision.has(name_)) {}

// Clang cannot see that `lock` holds `mutex_`, in this function and the next.
void Link::unlock_and_carry_out(HeldLock& lock, Effects& effects) OXCART_NO_THREAD_SAFETY_ANALYSIS {
  if (log_.is_behind(protocol_)) return follow_state_change(lock, effects);
  lock.unlock();
  carry_out(effects);
}

void Link::follow_state_change(HeldLock& lock, Effects& effects) OXCART_NO_THREAD_SAFETY_ANALYSIS {
  std::shared_ptr<Connection> dropped;
  if (connection_ && (protocol_.state() == State::kDown || protocol_.state() == State::kCut)) {
    dropped = std::move(connection_);
    dropped->drop();
  }
  if (!is_own()) {
    node_state_->streams += (protocol_.stream() != 0 ? 1 : 0) - (log_.stream() != 0 ? 1 : 0);
  }
  const std::uint64_t ended_stream = log_.stream() != protocol_.stream() ? log_.stream() : 0;
  const LinkLog::Entries entries =
      log_.catch_up(protocol_, name_, connection_ ? connection_->stream().transport() : "nothing");
  lock.unlock();

  for (const auto& [level, text] : entries) node_state_->log(level, text);
  if (ended_stream != 0) node_state_->budget.forget(*this, ended_stream);
  effects.credit_returned = true;
  carry_out(effects);
  if (ended_stream != 0) node_state_->service->on_life_ended({this, ended_stream});
  node_state_->sweep_soon();
}

void Link::carry_out(Effects& effects) {
  tell_callers(effects);
  if (effects.calls_abandoned > 0) node_state_->service->on_abandoned(effects.calls_abandoned);
  if (effects.flows_resumed) node_state_->service->on_resumed();
}

void Link::receive(const Connection& from, Frame& frame, TimePoint now) {
  HeldLock lock(mutex_);
  if (&from != connection_.get()) return;
  const std::uint64_t stream = protocol_.stream();
  Effects reused{.ended = std::move(spare_endings_)};
  const bool is_notice = frame.header.kind == FrameKind::kNotice;
  std::vector<FutureState::Callback> on_item;
  update(lock, reused, [&](Effects& effects) OXCART_REQUIRES(mutex_) {
    protocol_.receive(frame, now, effects);
    // Under the lock, so that the item is there before the call can end.
    if (effects.item_for != nullptr) {
      on_item = static_cast<StreamingCall*>(effects.item_for)->add_item(std::move(frame.message));
    }
    if (is_notice) connection_->pause_input(protocol_.notice_bytes() > notice_share(*node_state_));
  });
  for (const FutureState::Callback& callback : on_item) callback();
  reused.ended.clear();
  spare_endings_ = std::move(reused.ended);
  if (is_notice) node_state_->sweep_soon();
  if (reused.is_for_budget) tell_budget(stream, frame);
}

void Link::on_heard(const Connection& from) {
  const HeldLock lock(mutex_);
  if (&from == connection_.get()) protocol_.on_heard(Clock::now());
}

bool Link::try_flush() {
  if (!mutex_.try_lock()) return false;
  const HeldLock lock(mutex_, std::adopt_lock);
  protocol_.flush(Clock::now());
  return true;
}

void Link::cut(const Connection& connection, std::string_view reason) {
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
    if (&connection != connection_.get()) return;
    protocol_.cut(
        reason, Clock::now(), effects,
        connection_->stream().read_by_other_end().value_or(LinkProtocol::kMayHaveReadAll));
  });
}

void Link::on_exit(std::string_view cause) {
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) { protocol_.on_exit(cause, effects); });
}

void Link::end(const Connection& connection, std::string_view reason) {
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
    if (&connection == connection_.get()) protocol_.end(reason, effects);
  });
}

void Link::disconnect(std::string_view reason) {
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) { protocol_.end(reason, effects); });
}

ResumePoint Link::accept(const Offer& offer) {
  ResumePoint resume_point;
  node_state_->poller.between_passes([&] {
    update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
      resume_point = protocol_.accept(offer, Clock::now(), effects);
    });
  });
  return resume_point;
}

void Link::forgo(std::uint64_t attempt) {
  const HeldLock lock(mutex_);
  protocol_.forgo(attempt);
}

void Link::attach(std::unique_ptr<ByteStream> stream, const Agreement& agreement, Hosts hosts) {
  Adopt adopt = stream->adopter();
  const auto connection = std::make_shared<Connection>(shared_from_this(), std::move(stream));
  node_state_->poller.add(connection, [&] {
    update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
      connection->decode_with(protocol_.attach(*connection, agreement, std::move(adopt),
                                               Clock::now(), effects,
                                               node_state_->listed_functions()));
      if (connection_) connection_->drop();
      connection_ = connection;
      hosts_ = std::move(hosts);
      resumes_ = agreement.resumes ? resumes_ + 1 : 0;
    });
  });
}

void Link::on_redial(std::uint64_t instance, FailureDetector::Redial redial) {
  const HeldLock lock(mutex_);
  if (!protocol_.is_with(instance)) return;
  protocol_.on_redial(redial);
  if (redial == FailureDetector::Redial::kRefused) node_state_->sweep_soon();
}

std::uint64_t Link::stream() const {
  const HeldLock lock(mutex_);
  return protocol_.stream();
}

bool Link::is_with(std::uint64_t instance) const {
  const HeldLock lock(mutex_);
  return protocol_.is_with(instance);
}

bool Link::is_sound(std::uint64_t instance) const {
  const HeldLock lock(mutex_);
  return protocol_.is_sound(instance, Clock::now());
}

void Link::send_notice(std::uint64_t stream, const Notice& notice) {
  const HeldLock lock(mutex_);
  if (protocol_.stream() == stream) protocol_.send_notice(notice);
}

Destination::SweepReport Link::sweep(const SweepInput& input) {
  const TimePoint now = input.now;
  SweepReport report;
  std::shared_ptr<Connection> to_trim;
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
    OutgoingCalls& calls = protocol_.outgoing();
    if (node_state_->draining.load()) protocol_.announce_drain();
    const TimePoint next_tick = protocol_.tick(now, effects);
    if (input.auth_failure && protocol_.state() == State::kDown) {
      calls.fail_backlog(ErrorKind::kAuth, *input.auth_failure, effects);
    }
    const TimePoint next_deadline = calls.expire(
        now, [&]() OXCART_REQUIRES(mutex_) { return describe_problem(input); }, effects);
    // A little early, so that many links share one sweep.
    if (now + Arena::kTrimEvery / 10 >= next_trim_) {
      next_trim_ = kNever;
      to_trim = connection_;
    }
    if (connection_) connection_->pause_input(false);
    // A supervisor asks for the counts of a link whose peer has gone.
    is_retired_ = protocol_.is_idle() && (closed_ || !protocol_.is_supervised());
    const bool is_up = protocol_.state() == State::kUp;
    report = {std::min({next_tick, next_deadline, next_trim_}),
              protocol_.stream(),
              hosts_.other,
              protocol_.take_notices(),
              is_up,
              !is_own() && !protocol_.is_supervised(),
              !is_up && protocol_.state() != State::kOpening && calls.has_backlog(),
              is_retired_};
  });
  if (Arena* const arena = to_trim ? to_trim->stream().arena() : nullptr) {
    const TimePoint again = after(now, arena->trim());
    const HeldLock lock(mutex_);
    next_trim_ = std::min(next_trim_, again);
    report.next_sweep = std::min(report.next_sweep, again);
  }
  return report;
}

std::string Link::describe_problem(const SweepInput& input) const {
  if (protocol_.state() == State::kUp) return {};
  std::string problem = input.why_unlinked(name_);
  if (protocol_.last_error().empty()) return problem;
  return fmt::format("{}: {}; {}",
                     protocol_.state() == State::kDown ? "its last link ended" : "its link was cut",
                     protocol_.last_error(), problem);
}

bool Link::is_busy() const {
  const HeldLock lock(mutex_);
  return protocol_.is_busy() || (connection_ && connection_->has_unsent());
}

void Link::say_goodbye(const Error& reason) {
  update([&](Effects& effects) OXCART_REQUIRES(mutex_) {
    closed_ = reason;
    protocol_.say_goodbye(reason, Clock::now(), effects);
  });
}

// Closing a TCP socket that has unread input resets it, which discards what is still in transit.
bool Link::should_linger() const {
  const HeldLock lock(mutex_);
  return connection_ && (protocol_.has_unwritten() || connection_->has_unsent() ||
                         connection_->stream().transport() == "tcp");
}

std::optional<LinkStats> Link::stats() const {
  const HeldLock lock(mutex_);
  return current_stats();
}

void Link::add_to(NodeStats& stats) const {
  const HeldLock lock(mutex_);
  stats.traffic = stats.traffic + protocol_.total_traffic();
  protocol_.outgoing().counters().add_to(stats);
  if (std::optional<LinkStats> own = current_stats()) stats.links[name_] = std::move(*own);
}

std::optional<LinkStats> Link::current_stats() const {
  if (!connection_) return std::nullopt;
  return LinkStats{std::string(connection_->stream().transport()),
                   node_state_->tls != nullptr,
                   protocol_.traffic(),
                   protocol_.outgoing().size(),
                   resumes_,
                   hosts_.own,
                   calls_sent_,
                   calls_received_,
                   protocol_.state() == State::kUp};
}

}  // namespace oxcart::rpc
