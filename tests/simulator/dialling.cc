#include "dialling.h"

#include <utility>

namespace oxcart::rpc::simulator {
namespace {

using Role = Handshake::Role;
using Step = Handshake::Step;
using Redial = FailureDetector::Redial;

bool is_linked(const Process& process, const Hello& peer) {
  const auto found = process.links.find(peer.name);
  return found != process.links.end() &&
         found->second->protocol().is_sound(peer.instance, process.world.now);
}

}  // namespace

FakeHandshakeDriver::FakeHandshakeDriver(Process& process, FakeSocket socket, Role role,
                                         Duration timeout)
    : process_(process),
      socket_(std::move(socket)),
      handshake_(role, process.own, /*has_token=*/false),
      deadline_(process.world.now + std::min(timeout, process.own.limits.handshake_timeout)) {}

FakeHandshakeDriver::~FakeHandshakeDriver() {
  if (claimed_) claimed_->protocol().forgo(attempt_);
}

FakeHandshakeDriver::Outcome FakeHandshakeDriver::step() {
  if (process_.world.now >= deadline_) return Outcome::kFailed;
  process_.host.wake_by(deadline_);
  try {
    return advance();
  } catch (const Refused& refusal) {
    process_.world.trace("{} greets {}: {}", process_.own.name, theirs().name, refusal.what());
    return Outcome::kFailed;
  }
}

FakeHandshakeDriver::Outcome FakeHandshakeDriver::advance() {
  while (handshake_.step() != Step::kDone) {
    if (handshake_.step() == Step::kGreet) {
      if (handshake_.role() == Role::kDialler && is_linked(process_, theirs())) {
        return Outcome::kFailed;
      }
      socket_.write_all(handshake_.greet());
    } else if (handshake_.step() == Step::kDecide) {
      decide();
    } else {
      std::string bytes(handshake_.wanted(), '\0');
      const std::optional<std::size_t> count = socket_.read(bytes);
      if (!count) return Outcome::kFailed;
      if (count == 0) return Outcome::kPending;
      bytes.resize(*count);
      handshake_.feed(bytes);
    }
  }
  const Agreement agreement = handshake_.agreement();
  const bool shares_memory = offers_segment_ && handshake_.they_sent_segment();
  require(!shares_memory || !agreement.resumes, "a stream resumes in shared memory");
  claimed_->attach(std::move(socket_), agreement, shares_memory);
  return Outcome::kLinked;
}

void FakeHandshakeDriver::decide() {
  const std::shared_ptr<FakeLink> link = FakeLink::to(process_, theirs().name);
  const Offer offer = handshake_.offer(++process_.last_attempt);
  ResumePoint resume_point;
  try {
    link->update([&](Effects& effects) {
      resume_point = link->protocol().accept(offer, process_.world.now, effects);
    });
  } catch (const Refused& refusal) {
    socket_.write_all(Handshake::refuse(refusal.what()));
    throw;
  }
  process_.world.trace("{} accepts attempt {} with {}, at byte {} of stream {}", process_.own.name,
                       offer.attempt, theirs().name, resume_point.position, resume_point.stream);
  claimed_ = link;
  attempt_ = offer.attempt;
  offers_segment_ =
      handshake_.both_have(kFeatureSharedMemory) &&
      (handshake_.leads() || (handshake_.they_sent_segment() && resume_point.stream == 0));
  socket_.write_all(handshake_.accept(resume_point, offers_segment_));
}

FakeDialler::FakeDialler(Process& process, const Address& address)
    : process_(process), target_(process.cluster.network.host_at(address)) {
  dial();
}

FakeLink* FakeDialler::link() const {
  if (!peer_) return nullptr;
  const auto found = process_.links.find(peer_->name);
  const bool is_with =
      found != process_.links.end() && found->second->protocol().is_with(peer_->instance);
  return is_with ? found->second.get() : nullptr;
}

void FakeDialler::dial() {
  Network& network = process_.cluster.network;
  const TimePoint there = network.arrival(process_.host, target_);
  connects_at_ = std::max(there, network.arrival(target_, process_.host));
  timer_ = std::min(*connects_at_, process_.world.now + DialPace::kConnectWithin);
  process_.host.wake_by(timer_);
}

void FakeDialler::step() {
  if (process_.world.now >= timer_) {
    timer_ = kNever;
    connects_at_ ? on_connect_finished() : dial();
  }
  if (handshake_) on_handshake_ended(handshake_->step());
  process_.host.wake_by(timer_);
}

void FakeDialler::on_connect_finished() {
  if (process_.world.now < std::exchange(connects_at_, {})) return retry_later(Redial::kTrying);
  std::optional<FakeSocket> socket = process_.cluster.network.connect(process_.host, target_);
  if (!socket) return retry_later(Redial::kRefused);
  handshake_.emplace(process_, std::move(*socket), Role::kDialler,
                     has_stream() ? DialPace::resume_within(link()->protocol().limits().dead_after)
                                  : Duration::max());
}

void FakeDialler::on_handshake_ended(FakeHandshakeDriver::Outcome outcome) {
  if (outcome == FakeHandshakeDriver::Outcome::kPending) return;
  const Hello peer = handshake_.value().theirs();
  handshake_.reset();
  if (outcome == FakeHandshakeDriver::Outcome::kLinked || is_linked(process_, peer)) {
    peer_ = peer;
    linked_since_ = process_.world.now;
    process_.sweep_soon();
    return;
  }
  const bool is_replaced = peer_ && !peer.name.empty() && peer.instance != peer_->instance;
  retry_later(is_replaced ? Redial::kRefused : Redial::kTrying);
}

void FakeDialler::check_link() {
  if (!linked_since_ || !peer_ || is_linked(process_, *peer_)) return;
  pace_.on_link_lost(has_stream(), process_.world.now - *linked_since_);
  linked_since_.reset();
  retry_later(Redial::kTrying);
}

void FakeDialler::retry_later(Redial redial) {
  if (FakeLink* known = link()) {
    known->protocol().on_redial(redial);
    if (redial == Redial::kRefused) process_.sweep_soon();
  }
  timer_ = process_.world.now + pace_.next_wait(has_stream());
  process_.host.wake_by(timer_);
}

}  // namespace oxcart::rpc::simulator
