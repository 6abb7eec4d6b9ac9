#include "link.h"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "call.h"
#include "oxcart/base/random.h"

namespace oxcart::rpc {
namespace {

using State = Session::State;

void tell_observer(const Call& call, std::string_view peer) {
  const auto& [observer, function, start] = *call.observation;
  observer->on_ended({call.id, peer, function, start, std::get_if<Error>(&call.outcome)});
}

// Notices hold no credit, so a link that has more than this is not read until a sweep takes them.
std::uint64_t notice_share(const NodeState& node_state) {
  constexpr std::uint64_t kPartOfBudget = 16;
  const std::uint64_t streams = std::max<std::int64_t>(node_state.streams.load(), 1);
  return std::max(kMaxUngrantedBytes,
                  node_state.options.limits.max_total_queued_bytes / kPartOfBudget / streams);
}

}  // namespace

// Ids count up from a random number, so that one tells its call from all others in a trace.
Link::Link(std::shared_ptr<NodeState> node_state, std::string name)
    : node_state_(std::move(node_state)),
      name_(std::move(name)),
      session_(name_, node_state_->options.limits, random_id() / 2) {}

// Releases the lock.
void Link::settle(Lock& lock, Effects& effects) {
  if (journal_.is_behind(session_)) return settle_change(lock, effects);
  lock.unlock();
  carry_out(effects);
}

// The session has changed its state.
void Link::settle_change(Lock& lock, Effects& effects) {
  std::shared_ptr<Connection> dropped;
  if (connection_ && (session_.state() == State::kDown || session_.state() == State::kCut)) {
    dropped = std::move(connection_);
    dropped->drop();
  }
  if (!is_own()) {
    node_state_->streams += (session_.stream() != 0 ? 1 : 0) - (journal_.stream() != 0 ? 1 : 0);
  }
  const std::uint64_t ended_stream = journal_.stream() != session_.stream() ? journal_.stream() : 0;
  const bool has_departed = ended_stream != 0 && session_.stream() == 0;
  const LinkJournal::Entries entries = journal_.catch_up(
      session_, name_, connection_ ? connection_->stream().transport() : "nothing");
  lock.unlock();

  for (const auto& [level, text] : entries) node_state_->log(level, text);
  if (ended_stream != 0) node_state_->budget.forget(*this, ended_stream);
  effects.credit_returned = true;
  carry_out(effects);
  if (has_departed) node_state_->service->on_departed(this);
  node_state_->sweep_soon();
}

void Link::carry_out(Effects& effects) {
  if (!effects.ended.empty()) finish(effects.ended);
  if (effects.credit_returned) node_state_->poller.notify_all(credit_returned_);
  if (effects.calls_abandoned > 0) node_state_->service->on_abandoned(effects.calls_abandoned);
  if (effects.flows_resumed) node_state_->service->on_resumed();
}

// Every call is done before any callback runs, since a callback may look at the others.
void Link::finish(std::vector<Effects::Ending>& ended) {
  std::vector<std::function<void()>> callbacks;
  for (auto& [call, outcome] : ended) {
    call->outcome = std::move(outcome);
    std::unique_lock lock(call->mutex);
    if (call->observation) tell_observer(*call, name_);
    call->done.store(true, std::memory_order_release);
    std::ranges::move(call->callbacks, std::back_inserter(callbacks));
    call->callbacks.clear();
    lock.unlock();
    node_state_->poller.notify_all(call->signal);
  }
  for (const auto& callback : callbacks) callback();
}

void Link::receive(const Connection& from, Frame& frame, TimePoint now) {
  Lock lock(mutex_);
  if (&from != connection_.get()) return;
  const std::uint64_t stream = session_.stream();
  Effects reused{.ended = std::move(spare_endings_)};
  const bool is_notice = frame.header.kind == FrameKind::kNotice;
  const auto take_in = [&](Effects& effects) {
    session_.receive(frame, now, effects);
    if (is_notice) connection_->pause_input(session_.notice_bytes() > notice_share(*node_state_));
  };
  update(lock, take_in, reused);
  reused.ended.clear();
  spare_endings_ = std::move(reused.ended);
  if (is_notice) node_state_->sweep_soon();
  if (reused.is_for_budget) tell_budget(stream, frame);
}

void Link::on_heard(const Connection& from) {
  const Lock lock(mutex_);
  if (&from == connection_.get()) session_.on_heard(Clock::now());
}

bool Link::try_flush() {
  const Lock lock(mutex_, std::try_to_lock);
  if (lock) session_.flush(Clock::now());
  return lock.owns_lock();
}

void Link::cut(const Connection& connection, std::string_view reason) {
  Lock lock(mutex_);
  if (&connection != connection_.get()) return;
  update(lock, [&](Effects& effects) { session_.cut(reason, Clock::now(), effects); });
}

void Link::end(const Connection& connection, std::string_view reason) {
  Lock lock(mutex_);
  if (&connection != connection_.get()) return;
  update(lock, [&](Effects& effects) { session_.end(reason, effects); });
}

void Link::disconnect(std::string_view reason) {
  Lock lock(mutex_);
  update(lock, [&](Effects& effects) { session_.end(reason, effects); });
}

ResumePoint Link::accept(const Offer& offer) {
  ResumePoint resume_point;
  node_state_->poller.between_passes([&] {
    Lock lock(mutex_);
    update(lock,
           [&](Effects& effects) { resume_point = session_.accept(offer, Clock::now(), effects); });
  });
  return resume_point;
}

void Link::forgo(std::uint64_t attempt) {
  const Lock lock(mutex_);
  session_.forgo(attempt);
}

void Link::attach(std::unique_ptr<Stream> stream, const Agreement& agreement, Hosts hosts) {
  Adopt adopt = stream->adopter();
  const auto connection = std::make_shared<Connection>(shared_from_this(), std::move(stream));
  node_state_->poller.add(connection, [&] {
    Lock lock(mutex_);
    update(lock, [&](Effects& effects) {
      connection->decode_with(session_.attach(*connection, agreement, std::move(adopt),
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
  const Lock lock(mutex_);
  if (!session_.is_with(instance)) return;
  session_.on_redial(redial);
  if (redial == FailureDetector::Redial::kRefused) node_state_->sweep_soon();
}

std::uint64_t Link::stream() const {
  const Lock lock(mutex_);
  return session_.stream();
}

bool Link::is_with(std::uint64_t instance) const {
  const Lock lock(mutex_);
  return session_.is_with(instance);
}

bool Link::is_sound(std::uint64_t instance) const {
  const Lock lock(mutex_);
  return session_.is_sound(instance, Clock::now());
}

void Link::send_notice(std::uint64_t stream, const Notice& notice) {
  const Lock lock(mutex_);
  if (session_.stream() == stream) session_.send_notice(notice);
}

Link::Report Link::sweep(const Circumstances& circumstances, bool keep) {
  const TimePoint now = circumstances.now;
  Report report;
  std::shared_ptr<Connection> to_trim;
  Lock lock(mutex_);
  update(lock, [&](Effects& effects) {
    OutgoingCalls& calls = session_.outgoing();
    if (node_state_->draining.load()) session_.announce_drain();
    const TimePoint next_tick = session_.tick(now, effects);
    if (circumstances.auth_failure && session_.state() == State::kDown) {
      calls.fail_backlog(ErrorKind::kAuth, *circumstances.auth_failure, effects);
    }
    const TimePoint next_deadline =
        calls.expire(now, [&] { return describe_trouble(circumstances); }, effects);
    if (now >= next_trim_) {
      next_trim_ = kNever;
      to_trim = connection_;
    }
    if (connection_) connection_->pause_input(false);
    retired_ = !keep && session_.is_idle();
    const bool is_up = session_.state() == State::kUp;
    report = {std::min({next_tick, next_deadline, next_trim_}),
              session_.stream(),
              hosts_.other,
              session_.take_notices(),
              is_up,
              !is_up && session_.state() != State::kOpening && calls.has_backlog()};
  });
  if (Arena* const arena = to_trim ? to_trim->stream().arena() : nullptr) {
    const TimePoint again = after(now, arena->trim());
    lock.lock();
    next_trim_ = std::min(next_trim_, again);
    report.next_sweep = std::min(report.next_sweep, again);
  }
  return report;
}

std::string Link::describe_trouble(const Circumstances& circumstances) const {
  if (session_.state() == State::kUp) return {};
  std::string trouble = circumstances.trouble(name_);
  if (session_.last_error().empty()) return trouble;
  return fmt::format("{}: {}; {}",
                     session_.state() == State::kDown ? "its last link ended" : "its link was cut",
                     session_.last_error(), trouble);
}

bool Link::is_retired() const {
  const Lock lock(mutex_);
  return retired_;
}

bool Link::has_backlog() const {
  const Lock lock(mutex_);
  return session_.outgoing().has_backlog();
}

bool Link::is_busy() const {
  const Lock lock(mutex_);
  return session_.is_busy() || (connection_ && connection_->has_unsent());
}

void Link::say_goodbye(const Error& reason) {
  Lock lock(mutex_);
  closed_ = reason;
  update(lock, [&](Effects& effects) { session_.say_goodbye(reason, Clock::now(), effects); });
}

// Closing a TCP socket that has unread input resets it, which discards what is still in transit.
bool Link::should_linger() const {
  const Lock lock(mutex_);
  return connection_ && (session_.has_unwritten() || connection_->has_unsent() ||
                         connection_->stream().transport() == "tcp");
}

void Link::report_calls(NodeStats& stats) const {
  const Lock lock(mutex_);
  session_.outgoing().tally().add_to(stats);
}

void Link::report(NodeStats& stats) const {
  const Lock lock(mutex_);
  stats.traffic = stats.traffic + session_.total_traffic();
  if (!connection_) return;
  stats.links[name_] = {std::string(connection_->stream().transport()),
                        node_state_->tls != nullptr,
                        session_.traffic(),
                        session_.outgoing().size(),
                        resumes_,
                        hosts_.own,
                        calls_sent_,
                        calls_received_};
}

}  // namespace oxcart::rpc
