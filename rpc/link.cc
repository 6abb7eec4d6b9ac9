#include "link.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <utility>

#include "call.h"
#include "os/memory.h"

namespace oxcart::rpc {
namespace {

constexpr Duration kTrimEvery = std::chrono::seconds(5);

Cargo stow(std::string_view bytes, Arena* arena, Link::Blocks blocks) {
  Cargo cargo{bytes, nullptr, arena != nullptr ? arena->place(bytes) : nullptr};
  if (!cargo.placement && blocks == Link::Blocks::kCopied) {
    cargo.copy = copy_to_block(bytes).data;
    cargo.bytes = {cargo.copy.get(), bytes.size()};
  }
  return cargo;
}

}  // namespace

Link::Link(std::shared_ptr<Hub> hub, std::string name)
    : hub_(std::move(hub)), name_(std::move(name)), session_(name_, hub_->options.limits) {}

std::shared_ptr<Call> Link::submit(std::string_view function, const Payload& payload, Blocks blocks,
                                   TimePoint deadline, Interrupt interrupt) {
  auto call = std::make_shared<Call>();
  std::unique_lock lock(mutex_);
  for (TimePoint next_interrupt;;) {
    if (closed_) throw Error(*closed_);
    if (retired_) return nullptr;
    if (const auto id = session_.begin_call(function, message_bytes(payload), deadline, call)) {
      call->id = *id;
      break;
    }
    const std::uint32_t seen = credit_returned_.epoch();
    lock.unlock();
    // Other functions' answers may end each wait before it gets round to these two checks.
    const TimePoint now = Clock::now();
    if (interrupt != nullptr && now >= next_interrupt) {
      if (next_interrupt != TimePoint()) interrupt();
      next_interrupt = now + Poller::kInterruptEvery;
    }
    if (now >= deadline || !hub_->poller.wait(credit_returned_, seen, deadline, interrupt)) {
      throw Error(ErrorKind::kOverloaded,
                  fmt::format("the call to '{}' on '{}' was not sent: until its deadline, earlier "
                              "calls to that function filled max_queued_bytes",
                              function, name_));
    }
    lock.lock();
  }

  Session::Endings ended;
  try {
    Parcel parcel = prepare(payload, blocks, lock);
    session_.send_call(call->id, parcel, Clock::now(), ended);
  } catch (const std::bad_alloc&) {
    if (lock) lock.unlock();
    cancel(call->id);
    throw;
  }
  lock.unlock();
  hub_->sweep.ring_by(deadline);
  if (!ended.empty()) finish(ended);
  return call;
}

// Copies with the lock released. Should the connection go meanwhile, the session forgets the call
// or ticket, so a placement never reaches a connection other than its own.
Parcel Link::prepare(const Payload& payload, Blocks blocks, std::unique_lock<std::mutex>& lock) {
  Parcel parcel{payload.schema, payload.body, {}};
  if (payload.blocks.empty()) return parcel;
  const std::shared_ptr<Connection> connection = connection_;
  Arena* const arena = connection ? connection->arena() : nullptr;
  if (arena != nullptr && next_trim_ == kNever) {
    next_trim_ = Clock::now() + kTrimEvery;
    hub_->sweep.ring_by(next_trim_);
  }
  lock.unlock();
  parcel.blocks.reserve(payload.blocks.size());
  for (const std::string_view bytes : payload.blocks) {
    parcel.blocks.push_back(stow(bytes, arena, connection ? blocks : Blocks::kCopied));
  }
  lock.lock();
  return parcel;
}

void Link::end_loan(CallId id) {
  const std::scoped_lock lock(mutex_);
  if (connection_) connection_->end_loan(id);
}

bool Link::cancel(CallId id) {
  Session::Endings ended;
  {
    const std::scoped_lock lock(mutex_);
    session_.cancel(id, ended);
  }
  finish(ended);
  return !ended.empty();
}

void Link::reply(Ticket ticket, const Payload& payload) {
  if (hub_->inherited()) return;
  std::unique_lock lock(mutex_);
  if (const std::optional<Error> error = session_.check_size(message_bytes(payload), true)) {
    session_.fail(ticket, *error);
    return;
  }
  Parcel parcel = prepare(payload, Blocks::kCopied, lock);
  session_.reply(ticket, parcel);
}

void Link::fail(Ticket ticket, const Error& error) {
  if (hub_->inherited()) return;
  const std::scoped_lock lock(mutex_);
  session_.fail(ticket, error);
}

void Link::receive(const Connection& from, Frame& frame) {
  if (frame.header.kind == FrameKind::kRequest) {
    receive_request(from, frame);
    return;
  }
  Session::Endings ended;
  {
    const std::scoped_lock lock(mutex_);
    if (&from != connection_.get()) return;
    // A goodbye counts after this end's own too, or each would linger for the other.
    if (session_.is_open()) session_.receive(frame, Clock::now(), ended);
  }
  finish(ended);
  if (frame.header.kind == FrameKind::kCancel) hub_->service->on_abandoned();
  if (frame.header.kind == FrameKind::kGoodbye) throw StreamEnded("the peer was closed");
}

void Link::receive_request(const Connection& from, Frame& frame) {
  auto request = std::make_unique<Request>(shared_from_this());
  request->arrival_ = Clock::now();
  {
    const std::scoped_lock lock(mutex_);
    if (&from != connection_.get() || !session_.is_open()) return;
    const auto arrival = session_.receive_request(frame, request->abandoned_, request->arrival_);
    request->ticket_ = arrival.ticket;
    request->deadline_ = arrival.deadline;
  }
  request->message_ = std::move(frame.message);
  if (hub_->draining.load()) {
    request->fail(
        Error(ErrorKind::kPeerLost, fmt::format("the peer '{}' is closing", hub_->options.name)));
    return;
  }
  // The name lies in the request's storage, which the service may free while it still needs it.
  std::array<char, kMaxNameBytes> name;
  hub_->service->on_request({name.data(), frame.name.copy(name.data(), name.size())},
                            std::move(request));
}

void Link::lose(const Connection& connection, std::string_view reason) {
  Session::Endings ended;
  std::shared_ptr<Connection> lost;
  {
    const std::scoped_lock lock(mutex_);
    if (&connection != connection_.get()) return;
    lost = std::move(connection_);
    lost->shut_down(reason);
    session_.lose(reason, ended);
    last_error_ = reason;
    past_traffic_.bytes_sent += lost->traffic().bytes_sent;
    past_traffic_.bytes_received += lost->traffic().bytes_received;
  }
  finish(ended);
  hub_->service->on_abandoned();
  hub_->sweep.ring_by(Clock::now());
}

void Link::disconnect(std::string_view reason) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<Connection> connection = connection_;
  lock.unlock();
  if (connection) lose(*connection, reason);
}

void Link::attach(std::unique_ptr<Stream> stream, const Limits& agreed, std::uint64_t instance) {
  disconnect("the peer has connected anew");
  auto connection = std::make_shared<Connection>(shared_from_this(), std::move(stream), agreed);
  Session::Endings ended;
  hub_->poller.add(connection, [&] {
    const std::scoped_lock lock(mutex_);
    connection_ = connection;
    instance_ = instance;
    session_.open(*connection, agreed, Clock::now(), ended);
  });
  finish(ended);
}

std::optional<std::uint64_t> Link::instance() const {
  const std::scoped_lock lock(mutex_);
  return connection_ ? std::optional(instance_) : std::nullopt;
}

TimePoint Link::sweep(TimePoint now, std::string_view dial_errors) {
  Session::Endings ended;
  std::unique_lock lock(mutex_);
  const std::string trouble =
      last_error_.empty() ? std::string(dial_errors)
                          : fmt::format("its last link ended: {}; {}", last_error_, dial_errors);
  const TimePoint next_deadline = session_.expire(now, trouble, ended);
  if (now >= next_trim_) {
    Arena* const arena = connection_ ? connection_->arena() : nullptr;
    next_trim_ = arena != nullptr && arena->trim() ? now + kTrimEvery : kNever;
  }
  const TimePoint next = std::min(next_deadline, next_trim_);
  lock.unlock();
  finish(ended);
  return next;
}

bool Link::retire() {
  const std::scoped_lock lock(mutex_);
  retired_ = !connection_ && session_.outgoing_calls() == 0;
  return retired_;
}

bool Link::is_busy() const {
  const std::scoped_lock lock(mutex_);
  return session_.is_busy() || (connection_ && connection_->has_unsent());
}

void Link::say_goodbye(const Error& reason) {
  Session::Endings ended;
  {
    const std::scoped_lock lock(mutex_);
    closed_ = reason;
    session_.say_goodbye(reason, ended);
  }
  finish(ended);
}

// Closing a TCP socket that has unread input resets it, which discards what is still in transit.
bool Link::should_linger() const {
  const std::scoped_lock lock(mutex_);
  return connection_ && (connection_->has_unsent() || connection_->transport() == "tcp");
}

void Link::report(NodeStats& stats) const {
  const std::scoped_lock lock(mutex_);
  const Traffic current = connection_ ? connection_->traffic() : Traffic{};
  stats.traffic.bytes_sent += past_traffic_.bytes_sent + current.bytes_sent;
  stats.traffic.bytes_received += past_traffic_.bytes_received + current.bytes_received;
  if (connection_) {
    stats.links[name_] = {std::string(connection_->transport()), current,
                          session_.outgoing_calls()};
  }
}

// Every call is done before any callback runs, since a callback may look at the others.
void Link::finish(Session::Endings& ended) {
  std::vector<std::function<void()>> callbacks;
  for (auto& [call, outcome] : ended) {
    call->outcome = std::move(outcome);
    std::unique_lock lock(call->mutex);
    call->done = true;
    for (auto& callback : std::exchange(call->callbacks, {}))
      callbacks.push_back(std::move(callback));
    lock.unlock();
    hub_->poller.notify_all(call->signal);
  }
  for (const auto& callback : callbacks) callback();
  hub_->poller.notify_all(credit_returned_);
}

}  // namespace oxcart::rpc
