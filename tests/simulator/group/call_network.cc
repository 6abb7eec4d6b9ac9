#include "group/call_network.h"

#include <algorithm>
#include <array>
#include <vector>

namespace oxcart::rpc::simulator {

// A link between two peers, for as long as either of them takes it to be up.
struct CallNetwork::Route {
  std::array<FakePeer*, 2> ends;
  TimePoint lost_at = kNever;
  std::map<std::pair<std::string, std::string_view>, TimePoint> last_arrival{};  // By caller, verb.
};

FakePeer* CallNetwork::find(std::string_view name) {
  const auto found = std::ranges::find_if(
      peers_, [name](const FakePeer& peer) { return peer.is_alive && peer.name == name; });
  return found != peers_.end() ? &*found : nullptr;
}

void CallNetwork::schedule(FakePeer& peer, TimePoint time, std::function<void()> task) {
  if (time == kNever) return;
  tasks_.emplace(std::max(time, world_.now), std::pair(&peer, std::move(task)));
}

bool CallNetwork::run_for(Duration length, const std::function<bool()>& is_done) {
  const TimePoint end = world_.now + length;
  while (!tasks_.empty() && tasks_.begin()->first <= end) {
    auto next = tasks_.extract(tasks_.begin());
    const auto& [peer, task] = next.mapped();
    world_.now = next.key();
    if (world_.now < peer->frozen_until) {
      next.key() = peer->frozen_until;
      tasks_.insert(std::move(next));
    } else if (peer->is_alive) {
      task();
      if (is_done && is_done()) return true;
    }
  }
  world_.now = end;
  return is_done && is_done();
}

RequestId CallNetwork::call(FakePeer& from, std::string to, std::string_view verb,
                            wire::Packet packet, Duration timeout, OnEnd on_end) {
  const auto id = RequestId{++last_call_};
  calls_.emplace(id,
                 CallInFlight{&from, std::move(to), verb, std::move(packet), std::move(on_end)});
  schedule(from, after(world_.now, timeout), [this, id] {
    const auto found = calls_.find(id);
    if (found == calls_.end() || !found->second.on_end) return;
    const OnEnd timed_out = found->second.on_end;
    cancel(id);
    timed_out(Error(ErrorKind::kTimeout, "the call timed out"));
  });
  send_waiting(from);
  return id;
}

std::shared_ptr<CallNetwork::Route> CallNetwork::route_of(FakePeer& from, const std::string& to) {
  if (const auto found = routes_.find({&from, to}); found != routes_.end()) return found->second;
  FakePeer* const other = find(to);
  if (other == nullptr || world_.now < other->frozen_until ||
      world_.now < partitioned_until_[{&from, to}] || routes_.contains({other, from.name})) {
    return nullptr;
  }
  const auto route = std::make_shared<Route>(Route{{&from, other}});
  routes_[{&from, to}] = routes_[{other, from.name}] = route;
  return route;
}

void CallNetwork::send_waiting(FakePeer& from) {
  bool must_redial = false;
  for (auto& [id, call] : calls_) {
    if (call.from != &from || call.route) continue;
    call.route = route_of(from, call.to);
    if (!call.route) {
      must_redial = true;
      continue;
    }
    call.server = call.route->ends[call.route->ends[0] == &from ? 1 : 0];
    TimePoint& last = call.route->last_arrival[{from.name, call.verb}];
    call.arrival = last = std::max(last, after_delay());
    schedule(*call.server, call.arrival, [this, id = id] { deliver(id); });
  }
  if (must_redial && !std::exchange(from.is_redialling, true)) {
    schedule(from, after_delay(), [this, &from] {
      from.is_redialling = false;
      send_waiting(from);
    });
  }
}

// A call that has been cancelled meanwhile may still arrive, as it would if it had left already.
void CallNetwork::deliver(RequestId id) {
  const auto found = calls_.find(id);
  if (found == calls_.end() || found->second.route->lost_at <= world_.now) return;
  CallInFlight& call = found->second;
  call.is_held = true;
  if (call.server->handler == nullptr) {
    return answer(id, Error(ErrorKind::kNoSuchFunction, "the peer has no such service"));
  }
  call.server->handler->on_request(id, call.from->name, call.verb, call.packet.payload());
}

void CallNetwork::answer(RequestId id, Answer answer) {
  CallInFlight& call = calls_.at(id);
  require(std::exchange(call.is_held, false), "a '{}' was answered twice", call.verb);
  schedule(*call.from, after_delay(), [this, id, route = call.route, answer = std::move(answer)] {
    if (route->lost_at <= world_.now) return;
    const auto* error = std::get_if<Error>(&answer);
    end(id, error != nullptr ? CallOutcome(*error) : std::get<wire::Packet>(answer).payload());
  });
  forget_if_over(id);
}

void CallNetwork::end(RequestId id, const CallOutcome& outcome) {
  const auto found = calls_.find(id);
  if (found == calls_.end()) return;
  const OnEnd on_end = std::exchange(found->second.on_end, nullptr);
  forget_if_over(id);
  if (on_end) on_end(outcome);
}

void CallNetwork::cancel(RequestId id) {
  const auto found = calls_.find(id);
  if (found == calls_.end() || !std::exchange(found->second.on_end, nullptr)) return;
  const CallInFlight& call = found->second;
  if (!call.route) return forget_if_over(id);
  schedule(*call.server, std::max(call.arrival, after_delay()), [this, id, route = call.route] {
    if (world_.now < route->lost_at) abandon(id);
  });
}

void CallNetwork::abandon(RequestId id) {
  const auto found = calls_.find(id);
  if (found == calls_.end()) return;
  CallHandler* const handler = found->second.server->handler;
  const bool was_held = std::exchange(found->second.is_held, false);
  forget_if_over(id);
  if (was_held && handler != nullptr) handler->on_abandoned(id);
}

void CallNetwork::forget_if_over(RequestId id) {
  const CallInFlight& call = calls_.at(id);
  if (!call.on_end && !call.is_held) calls_.erase(id);
}

// Faults.

void CallNetwork::kill(FakePeer& peer) {
  peer.is_alive = false;
  lose_all(peer, world_.random.pick<Duration>({kLongestDelay, kDeadAfter}));
}

void CallNetwork::freeze(FakePeer& peer, Duration length) {
  peer.frozen_until = std::max(peer.frozen_until, world_.now + length);
  if (length > kDeadAfter) lose_all(peer, kDeadAfter);
}

void CallNetwork::partition(FakePeer& one, const FakePeer& other, Duration length) {
  if (&one == &other) return;
  for (const PeerAndName& key : {PeerAndName(&one, other.name), PeerAndName(&other, one.name)}) {
    partitioned_until_[key] = std::max(partitioned_until_[key], world_.now + length);
    if (const auto found = routes_.find(key); found != routes_.end()) {
      lose(found->second, kDeadAfter);
    }
  }
}

void CallNetwork::lose_all(const FakePeer& peer, Duration noticed_within) {
  for (const FakePeer& other : peers_) {
    const auto found = routes_.find({&peer, other.name});
    if (other.name != peer.name && found != routes_.end()) lose(found->second, noticed_within);
  }
}

void CallNetwork::lose(const std::shared_ptr<Route>& route, Duration noticed_within) {
  if (route->lost_at != kNever) return;
  route->lost_at = after_delay();  // Some of what is in flight still arrives.
  for (const int end : {0, 1}) {
    schedule(
        *route->ends[end], route->lost_at + world_.random.up_to(noticed_within),
        [this, route, end] { notice_loss(*route->ends[end], route->ends[1 - end]->name, *route); });
  }
}

void CallNetwork::notice_loss(FakePeer& peer, const std::string& other, const Route& route) {
  routes_.erase({&peer, other});
  std::vector<std::pair<RequestId, bool>> affected;
  for (const auto& [id, call] : calls_) {
    if (call.route.get() == &route) affected.emplace_back(id, call.from == &peer);
  }
  for (const auto& [id, is_own] : affected) {
    if (is_own) {
      end(id, Error(ErrorKind::kPeerLost, fmt::format("the link to '{}' was lost", other)));
    } else {
      abandon(id);
    }
  }
}

}  // namespace oxcart::rpc::simulator
