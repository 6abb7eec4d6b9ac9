#include "link.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <iterator>
#include <utility>

#include "call.h"
#include "os/memory.h"
#include "os/random.h"
#include "oxcart/rpc/recycling.h"

namespace oxcart::rpc {
namespace {

using State = Session::State;

Cargo stow(const Payload& payload, std::size_t index, Arena* arena, Link::Blocks blocks) {
  const std::string_view bytes = payload.blocks[index];
  if (payload.keeper) return {bytes, {payload.keeper, const_cast<char*>(bytes.data())}, nullptr};
  Cargo cargo{bytes, payload.gifts.empty() ? nullptr : payload.gifts[index], nullptr};
  if (arena != nullptr) {
    cargo.placement = arena->placement_of(cargo.copy);
    if (!cargo.placement) cargo.placement = arena->place(bytes);
  }
  if (!cargo.placement && !cargo.copy && blocks == Link::Blocks::kCopied) {
    cargo.copy = copy_to_block(bytes).data;
    cargo.bytes = {cargo.copy.get(), bytes.size()};
  }
  return cargo;
}

void tell_observer(const Call& call, std::string_view peer) {
  const auto& [observer, function, start] = *call.observation;
  observer->on_ended({call.id, peer, function, start, std::get_if<Error>(&call.outcome)});
}

}  // namespace

// Ids count up from a random number, so that one tells its call from all others in a trace.
Link::Link(std::shared_ptr<Hub> hub, std::string name)
    : hub_(std::move(hub)),
      name_(std::move(name)),
      session_(name_, hub_->options.limits, random_id() / 2) {}

template <typename Change>
void Link::update(Lock& lock, const Change& change) {
  Effects effects;
  update(lock, change, effects);
}

template <typename Change>
void Link::update(Lock& lock, const Change& change, Effects& effects) {
  try {
    change(effects);
  } catch (...) {
    settle(lock, effects);
    throw;
  }
  settle(lock, effects);
}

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
    hub_->streams += (session_.stream() != 0 ? 1 : 0) - (journal_.has_stream() ? 1 : 0);
  }
  const bool has_departed = journal_.has_stream() && session_.stream() == 0;
  const LinkJournal::Entries entries = journal_.catch_up(
      session_, name_, connection_ ? connection_->stream().transport() : "nothing");
  lock.unlock();

  for (const auto& [level, text] : entries) hub_->log(level, text);
  effects.credit_returned = true;
  carry_out(effects);
  if (has_departed) hub_->service->on_departed(this);
  hub_->sweep_soon();
}

void Link::carry_out(Effects& effects) {
  if (!effects.ended.empty()) finish(effects.ended);
  if (effects.credit_returned) hub_->poller.notify_all(credit_returned_);
  if (effects.calls_abandoned > 0) hub_->service->on_abandoned(effects.calls_abandoned);
  if (effects.flows_resumed) hub_->service->on_resumed();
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
    hub_->poller.notify_all(call->signal);
  }
  for (const auto& callback : callbacks) callback();
}

std::shared_ptr<Call> Link::submit(Submission& submission) {
  auto call = make_recycled<Call>();
  call->observation = hub_->observer.observe(submission.terms.function);
  Lock lock(mutex_);
  const std::optional<CallId> id = wait_for_credit(submission, call, lock);
  if (!id) return nullptr;
  call->id = *id;
  try {
    Parcel parcel = prepare(submission.payload, submission.blocks, submission.now, lock);
    send_call(*id, parcel, submission.terms.deadline, submission.now, lock);
  } catch (const std::bad_alloc&) {
    if (lock) lock.unlock();
    cancel(*id);
    throw;
  }
  return call;
}

bool Link::must_look_again(const Submission& submission) const {
  return retired_ || (submission.only_if_open && !session_.takes_calls()) ||
         (diverts_ && !session_.outgoing().has_backlog());
}

std::optional<CallId> Link::wait_for_credit(Submission& submission,
                                            const std::shared_ptr<Call>& call, Lock& lock) {
  const CallTerms& terms = submission.terms;
  OutgoingCalls::Turn turn = 0;
  const auto leave_queue = [&] {
    if (turn == 0) return;
    if (!lock) lock.lock();
    session_.outgoing().leave(terms, turn);
    hub_->poller.notify_all(credit_returned_);
  };
  std::optional<CallId> id;
  try {
    for (TimePoint next_interrupt;; lock.lock()) {
      if (closed_) throw Error(*closed_);
      if (must_look_again(submission)) break;
      if (!diverts_) id = session_.outgoing().begin(terms, call, turn);
      if (id) break;
      const std::uint32_t seen = credit_returned_.epoch();
      lock.unlock();
      // Other functions' answers may end each wait before it gets round to these two checks.
      const TimePoint now = Clock::now();
      if (submission.interrupt != nullptr && now >= next_interrupt) {
        if (next_interrupt != TimePoint()) submission.interrupt();
        next_interrupt = now + Poller::kInterruptEvery;
      }
      if (now >= terms.deadline ||
          !hub_->poller.wait(credit_returned_, seen, terms.deadline, submission.interrupt)) {
        throw Error(ErrorKind::kOverloaded,
                    fmt::format("the call to '{}' on '{}' was not sent: until its deadline, "
                                "earlier calls to that function filled max_queued_bytes",
                                terms.function, name_));
      }
      submission.now = Clock::now();
    }
  } catch (...) {
    leave_queue();
    throw;
  }
  leave_queue();
  return id;
}

std::shared_ptr<Connection> Link::connection_for_blocks() {
  if (session_.state() != State::kUp || !connection_) return nullptr;
  if (connection_->stream().arena() != nullptr && next_trim_ == kNever) {
    next_trim_ = Clock::now() + Arena::kTrimEvery;
    hub_->sweep.ring_by(next_trim_);
  }
  return connection_;
}

Block Link::allocate(std::size_t size) {
  Lock lock(mutex_);
  const std::shared_ptr<Connection> connection = connection_for_blocks();
  lock.unlock();
  Arena* const arena = connection ? connection->stream().arena() : nullptr;
  return arena != nullptr ? arena->reserve(size) : Block();
}

// Copies with the lock released. Should shared memory go meanwhile, the session forgets the call or
// ticket, so a placement never reaches a connection other than its own.
Parcel Link::prepare(const Payload& payload, Blocks blocks, TimePoint& now, Lock& lock) {
  Parcel parcel{payload.schema, payload.body};
  const bool is_long = parcel.content_bytes() > kMaxContentBytes;
  if (payload.blocks.empty() && !is_long) return parcel;
  const std::shared_ptr<Connection> connection = connection_for_blocks();
  Arena* const arena = connection ? connection->stream().arena() : nullptr;
  lock.unlock();
  if (is_long) parcel.keep();
  parcel.blocks.reserve(payload.blocks.size());
  if (!connection && is_glob(name_)) blocks = Blocks::kCopied;  // A loan cannot be handed over.
  for (std::size_t i = 0; i < payload.blocks.size(); ++i) {
    parcel.blocks.push_back(stow(payload, i, arena, blocks));
  }
  lock.lock();
  now = Clock::now();
  return parcel;
}

void Link::send_call(CallId id, Parcel& parcel, TimePoint deadline, TimePoint now, Lock& lock) {
  const bool must_be_found = session_.state() != State::kUp && !session_.outgoing().has_backlog();
  ++calls_sent_;
  update(lock, [&](Effects& effects) { session_.outgoing().send(id, parcel, now, effects); });
  if (must_be_found) hub_->sweep_soon();
  hub_->sweep.ring_by(deadline);
}

void Link::divert(bool diverts) {
  Lock lock(mutex_);
  if (std::exchange(diverts_, diverts) == diverts) return;
  lock.unlock();
  hub_->poller.notify_all(credit_returned_);
}

bool Link::hand_over(const std::shared_ptr<Link>& target) {
  Lock lock(mutex_);
  std::optional<OutgoingCalls::Unsent> unsent = session_.outgoing().take_unsent();
  lock.unlock();
  if (!unsent) return false;
  hub_->poller.notify_all(credit_returned_);

  Lock target_lock(target->mutex_);
  unsent->terms.function = unsent->function;
  const CallId id = target->session_.outgoing().adopt(unsent->terms, unsent->call);
  {
    const std::scoped_lock call_lock(unsent->call->mutex);
    unsent->call->moved_to = target;
    unsent->call->id = id;
  }
  target->send_call(id, unsent->parcel, unsent->terms.deadline, Clock::now(), target_lock);
  return true;
}

void Link::end_loan(CallId id) {
  Lock lock(mutex_);
  update(lock, [&](Effects& effects) {
    try {
      session_.end_loan(id);
    } catch (const std::bad_alloc&) {
      session_.end("there was no memory to keep a call that had ended", effects);
    }
  });
}

bool Link::cancel(CallId id) {
  bool has_ended = false;
  Lock lock(mutex_);
  update(lock, [&](Effects& effects) {
    session_.outgoing().cancel(id, Clock::now(), effects);
    has_ended = !effects.ended.empty();
  });
  return has_ended;
}

std::optional<std::uint64_t> Link::load(TimePoint now) const {
  const Lock lock(mutex_);
  return session_.takes_calls() ? std::optional(session_.load(now)) : std::nullopt;
}

std::uint32_t Link::count_answer(const Request& request) const {
  return request.is_load_ ? --hub_->unanswered : hub_->unanswered.load();
}

void Link::reply(const Request& request, const Payload& payload, TimePoint now) {
  if (hub_->inherited()) return;
  const Session::Ticket ticket{request.stream_, request.call_};
  Lock lock(mutex_);
  if (const auto bytes = message_bytes(payload); bytes > session_.limits().max_message_bytes) {
    session_.fail(ticket, too_large(bytes, session_.limits(), true), count_answer(request), now);
    return;
  }
  // A socket's send window times its round trips from `now`, which is from before the encoding.
  if (connection_ && connection_->is_socket()) now = Clock::now();
  Parcel parcel = prepare(payload, Blocks::kCopied, now, lock);
  session_.reply(ticket, parcel, count_answer(request), now);
}

void Link::fail(const Request& request, const Error& error) {
  if (hub_->inherited()) return;
  const Lock lock(mutex_);
  session_.fail({request.stream_, request.call_}, error, count_answer(request), Clock::now());
}

void Link::receive(const Connection& from, Frame& frame, TimePoint now) {
  Lock lock(mutex_);
  if (&from != connection_.get()) return;
  Effects reused{.ended = std::move(spare_endings_)};
  update(lock, [&](Effects& effects) { session_.receive(frame, now, effects); }, reused);
  reused.ended.clear();
  spare_endings_ = std::move(reused.ended);
  if (frame.header.kind == FrameKind::kNotice) hub_->sweep_soon();
}

void Link::receive_request(const Connection& from, Frame& frame) {
  auto request = std::make_unique<Request>(shared_from_this());
  request->arrival_ = Clock::now();
  std::optional<Session::Arrival> arrival;
  Lock lock(mutex_);
  if (&from != connection_.get()) return;
  update(lock, [&](Effects& effects) {
    arrival = session_.receive_request(frame, request->abandoned_, request->arrival_, effects);
    ++calls_received_;
  });
  if (!arrival) return;
  request->is_load_ = !is_reserved(frame.name);
  if (request->is_load_) ++hub_->unanswered;
  request->stream_ = arrival->ticket.stream;
  request->call_ = arrival->ticket.call;
  request->deadline_ = arrival->deadline;
  request->flow_ = std::move(arrival->flow);
  request->priority_ = frame.header.priority;
  request->message_ = std::move(frame.message);
  // The handlers that are finishing may need this peer's own functions.
  if (hub_->draining.load() && !is_own()) {
    request->fail(
        Error(ErrorKind::kPeerLost, fmt::format("the peer '{}' is closing", hub_->options.name)));
    return;
  }
  // The name lies in the request's storage, which the service may free while it still needs it.
  std::array<char, kMaxNameBytes> name;
  hub_->service->on_request({name.data(), frame.name.copy(name.data(), name.size())},
                            std::move(request));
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

Bookmark Link::accept(const Offer& offer) {
  Bookmark bookmark;
  hub_->poller.between_passes([&] {
    Lock lock(mutex_);
    update(lock,
           [&](Effects& effects) { bookmark = session_.accept(offer, Clock::now(), effects); });
  });
  return bookmark;
}

void Link::forgo(std::uint64_t attempt) {
  const Lock lock(mutex_);
  session_.forgo(attempt);
}

void Link::attach(std::unique_ptr<Stream> stream, const Agreement& agreement, Hosts hosts) {
  Adopt adopt = stream->adopter();
  const auto connection = std::make_shared<Connection>(shared_from_this(), std::move(stream));
  hub_->poller.add(connection, [&] {
    Lock lock(mutex_);
    update(lock, [&](Effects& effects) {
      connection->decode_with(
          session_.attach(*connection, agreement, std::move(adopt), Clock::now(), effects));
      if (connection_) connection_->drop();
      connection_ = connection;
      hosts_ = std::move(hosts);
      resumes_ = agreement.resumes ? resumes_ + 1 : 0;
    });
  });
}

void Link::on_redial(std::uint64_t instance, Vigil::Redial redial) {
  const Lock lock(mutex_);
  if (!session_.is_with(instance)) return;
  session_.on_redial(redial);
  if (redial == Vigil::Redial::kRefused) hub_->sweep_soon();
}

bool Link::has_stream() const {
  const Lock lock(mutex_);
  return session_.stream() != 0;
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
    if (hub_->draining.load()) session_.announce_drain();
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

void Link::report(NodeStats& stats) const {
  const Lock lock(mutex_);
  stats.traffic = stats.traffic + session_.total_traffic();
  if (!connection_) return;
  stats.links[name_] = {std::string(connection_->stream().transport()),
                        hub_->tls != nullptr,
                        session_.traffic(),
                        session_.outgoing().size(),
                        resumes_,
                        hosts_.own,
                        calls_sent_,
                        calls_received_};
}

}  // namespace oxcart::rpc
