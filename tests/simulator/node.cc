#include "node.h"

#include <utility>

namespace oxcart::rpc::simulator {

using State = LinkProtocol::State;

FakeNode::FakeNode(Cluster& cluster, Host& host, Hello own)
    : world_(cluster.world),
      service_(FakeService::make(cluster.world, cluster.ledger)),
      process_{cluster, cluster.world, host, std::move(own), *service_},
      discovery_(process_.own.name) {
  const std::vector<ListedFunction> all{{"quick"}, {"slow"}, {"batched"}};
  // How many functions are served from the first one's queue.
  const std::size_t sharing = world_.random.pick({1, 2, 3});
  process_.functions.add(std::span(all).first(sharing));
  for (const ListedFunction& one : std::span(all).subspan(sharing))
    process_.functions.add({&one, 1});
}

FakeNode::~FakeNode() { stop_listening(); }

void FakeNode::listen() {
  Address address = process_.host.address;
  if (world_.random.one_in(2)) address.host = "0.0.0.0";
  process_.host.is_listening = true;
  discovery_.announce(address);
  process_.sweep_soon();
}

void FakeNode::stop_listening() {
  process_.host.is_listening = false;
  process_.host.unaccepted.clear();
}

void FakeNode::call(Plan plan) {
  FakeSession session{};
  if (plan.mode == CallMode::kInSession) {
    if (process_.sessions.empty()) return;
    session = process_.sessions[world_.random.below(process_.sessions.size())];
    plan.to = session.link->name();
    plan.function = session.opening->function;
    plan.priority = session.opening->priority;
    plan.rows = 1;
  }
  Waiter waiter{&process_.cluster.ledger.open(plan, process_.host, instance()), session.link, 0,
                session.life};
  waiter.record->session = session.opening;
  if (!try_submit(waiter)) waiters_.push_back(std::move(waiter));
  process_.host.wake_by(world_.now);
}

// Returns whether the caller has stopped waiting.
bool FakeNode::try_submit(Waiter& waiter) {
  Record& record = *waiter.record;
  const std::shared_ptr<FakeLink>& link = waiter.link;
  if (link && link->name() != record.to && link->protocol().state() != State::kUp) {
    link->leave(record, waiter.turn);
    waiter = {&record};
  }
  if (!link) waiter.link = route(record.to);
  if (record.session != nullptr && link->protocol().life() != waiter.life) {
    link->leave(record, waiter.turn);
    process_.cluster.ledger.on_end(record, Error(ErrorKind::kSessionLost, "its link has ended"));
    return true;
  }
  if (waiter.turn != 0 && world_.random.one_in(4)) link->stop_expecting_grant(record);
  if (!is_closing_ && world_.now < record.deadline) {
    std::shared_ptr<FakeCall> call = link->submit(record, waiter.turn);
    if (!call) return false;
    if (record.mode == CallMode::kStream) readers_.emplace_back(process_, call);
    calls_.push_back(std::move(call));
    return true;
  }
  link->leave(record, waiter.turn);
  process_.cluster.ledger.on_end(
      record, Error(is_closing_ ? ErrorKind::kCancelled : ErrorKind::kOverloaded, "no credit"));
  return true;
}

// Threads wake in any order.
void FakeNode::serve_waiters() {
  for (const Waiter& waiter : waiters_) {
    process_.has_credit_news |= world_.now >= waiter.record->deadline;
  }
  while (std::exchange(process_.has_credit_news, false) && !waiters_.empty()) {
    std::swap(waiters_.front(), waiters_[world_.random.below(waiters_.size())]);
    for (Waiter& waiter : std::exchange(waiters_, {})) {
      if (!try_submit(waiter)) waiters_.push_back(std::move(waiter));
    }
  }
  for (const Waiter& waiter : waiters_) process_.host.wake_by(waiter.record->deadline);
}

std::shared_ptr<FakeLink> FakeNode::route(const std::string& to) {
  if (is_glob(to) && !process_.links.contains(to)) process_.sweep_soon();
  std::shared_ptr<FakeLink> link = FakeLink::to(process_, to);
  if (!is_glob(to) || link->protocol().outgoing().has_backlog()) return link;
  const std::shared_ptr<FakeLink> match = least_loaded(to);
  return match ? match : link;
}

std::shared_ptr<FakeLink> FakeNode::least_loaded(const std::string& pattern) const {
  std::shared_ptr<FakeLink> best;
  for (const auto& [name, link] : process_.links) {
    if (link->protocol().state() != State::kUp || !matches(pattern, name)) continue;
    if (!best || link->protocol().load(world_.now) < best->protocol().load(world_.now)) best = link;
  }
  return best;
}

void FakeNode::cancel_one() {
  if (calls_.empty()) return;
  const std::size_t age = world_.random.below(std::min<std::size_t>(calls_.size(), 4));
  const FakeCall& call = *calls_[calls_.size() - 1 - age];
  const std::shared_ptr<FakeLink> link = call.link.lock();
  if (!link) return;
  call.record->was_cancelled = true;
  link->update(
      [&](Effects& effects) { link->protocol().outgoing().cancel(call.id, world_.now, effects); });
  require(call.record->has_ended, "call {} outlived its cancellation", call.record->number);
}

void FakeNode::say_goodbye() {
  is_closing_ = true;
  stop_listening();
  handshakes_.clear();
  diallers_.clear();
  discovery_diallers_.clear();
  for (const auto& entry : process_.links) {
    FakeLink& link = *entry.second;
    link.update([&](Effects& effects) {
      link.protocol().say_goodbye({ErrorKind::kOther, "it is closed"}, world_.now, effects);
    });
  }
  process_.has_credit_news = true;
  serve_waiters();
  for (const auto& call : calls_) {
    require(call->record->has_ended, "call {} outlived its peer", call->record->number);
  }
}

void FakeNode::disconnect() {
  for (const auto& entry : process_.links) {
    FakeLink& link = *entry.second;
    link.update([&](Effects& effects) { link.protocol().end("it is closed", effects); });
  }
}

void FakeNode::step() {
  Host& host = process_.host;
  host.wake_at = kNever;
  for (const auto& [name, link] : process_.links) link->check_failure_detection();
  // After a freeze, timers and input are both due, and either thread may be first.
  if (world_.now >= process_.sweep_at &&
      (world_.now == host.frozen_until || world_.random.one_in(2)))
    sweep();
  for (; !host.unaccepted.empty(); host.unaccepted.pop_front()) {
    handshakes_.emplace_back(process_, std::move(host.unaccepted.front()),
                             Handshake::Role::kListener);
  }
  handshakes_.remove_if([](FakeHandshakeDriver& one) {
    return one.step() != FakeHandshakeDriver::Outcome::kPending;
  });
  for (FakeDialler& dialler : diallers_) dialler.step();
  for (auto& [name, dialler] : discovery_diallers_) dialler.step();
  for (const auto& [name, link] : process_.links) link->pump();
  if (world_.now >= process_.sweep_at) sweep();
  serve_waiters();
  readers_.remove_if([](FakeReader& reader) { return !reader.step(); });
  host.wake_by(service_->step());
  host.wake_by(process_.sweep_at);
}

void FakeNode::sweep() {
  process_.sweep_at = kNever;
  for (FakeDialler& dialler : diallers_) dialler.check_link();
  for (auto& [name, dialler] : discovery_diallers_) dialler.check_link();
  for (const auto& [name, link] : process_.links) sweep_link(*link);
  if (is_closing_) return;
  follow_neighbours();
  follow_leads();
  std::erase_if(process_.links, [](const auto& entry) {
    return entry.second->protocol().is_idle() && !is_glob(entry.first);
  });
}

void FakeNode::sweep_link(FakeLink& link) {
  LinkProtocol& protocol = link.protocol();
  while (protocol.outgoing().has_backlog() && is_glob(link.name())) {
    const std::shared_ptr<FakeLink> target = least_loaded(link.name());
    if (!target) break;
    link.hand_over(*target);
  }
  link.update([&](Effects& effects) {
    process_.sweep_by(protocol.tick(world_.now, effects));
    process_.sweep_by(protocol.outgoing().expire(world_.now, [] { return ""; }, effects));
  });
}

void FakeNode::follow_neighbours() {
  Discovery::Names wanted;
  for (const auto& [name, link] : process_.links) {
    const LinkProtocol& protocol = link->protocol();
    const bool is_linked = protocol.state() == State::kUp || protocol.state() == State::kOpening;
    if (!is_linked && (protocol.outgoing().has_backlog() || is_glob(name))) wanted.insert(name);
  }
  discovery_.want(std::move(wanted));
  for (const auto& [name, link] : process_.links) {
    const std::uint64_t stream = link->protocol().stream();
    if (stream == 0) {
      if (streams_.erase(name) > 0) discovery_.on_unlinked(name);
      continue;
    }
    if (std::exchange(streams_[name], stream) != stream) discovery_.on_linked(name, link->host());
    for (Notice& notice : link->protocol().take_notices())
      discovery_.on_notice(name, std::move(notice));
  }
  for (const auto& [name, notice] : discovery_.take_notices()) {
    world_.trace("{} tells {}: Notice {} of '{}', with {} addresses", process_.own.name, name,
                 static_cast<int>(notice.kind), notice.name, notice.addresses.size());
    process_.links.at(name)->protocol().send_notice(notice);
  }
}

// A name has one address here, so that is not part of the key.
void FakeNode::follow_leads() {
  Discovery::Names pursued;
  for (const auto& [name, address] : discovery_.candidates()) {
    const auto link = process_.links.find(name);
    if (link != process_.links.end() && link->second->protocol().state() == State::kUp) continue;
    require(process_.cluster.network.host_at(address).name == name, "a lead to {} is wrong", name);
    pursued.insert(name);
    discovery_diallers_.try_emplace(name, process_, address);
  }
  std::erase_if(discovery_diallers_, [&pursued](const auto& entry) {
    return !pursued.contains(entry.first) && !entry.second.has_stream();
  });
}

void FakeNode::check_at_rest() const {
  const std::string& own = process_.own.name;
  require(process_.unanswered == 0, "{} has requests left", own);
  require(process_.budget.waiting() == 0, "{} has asks left", own);
  for (const auto& [name, link] : process_.links) {
    const LinkProtocol& protocol = link->protocol();
    require(protocol.outgoing().is_idle() && !protocol.is_busy(), "{} has calls left for {}", own,
            name);
    require(is_glob(name) || protocol.state() == State::kUp, "the link from {} to {} is not up",
            own, name);
  }
}

}  // namespace oxcart::rpc::simulator
