#include "groups/membership/broker_client.h"

#include <fmt/format.h>

#include <chrono>
#include <utility>

namespace oxcart {
namespace {

using namespace std::chrono_literals;

// A greeting that times out says why the broker has no link.
constexpr rpc::Duration kGreetWithin = 500ms;
constexpr rpc::Duration kPauseAfterError = 50ms;

void cancel(std::optional<rpc::Future>& slot) {
  if (const auto call = std::exchange(slot, std::nullopt)) call->cancel();
}

}  // namespace

BrokerClient::BrokerClient(const PeerContext& peer_context, Strand& strand, std::string broker,
                           Claim claim, Events events)
    : peer_context_(peer_context),
      strand_(strand),
      broker_(std::move(broker)),
      events_(std::move(events)),
      claim_(std::move(claim)) {}

void BrokerClient::advance(rpc::TimePoint now) {
  if (now < greet_at_) return strand_.ring_by(greet_at_);
  greet_at_ = rpc::kNever;
  call(greeting_, "greet", kGreetWithin, [this](const rpc::Message&) { attend(); });
}

void BrokerClient::complain() {
  claim_.is_broken = true;
  if (attending_) ask();
}

void BrokerClient::hang_up() {
  for (auto* slot : {&greeting_, &attending_, &asking_}) cancel(*slot);
}

void BrokerClient::suspend() {
  hang_up();
  greet_at_ = rpc::kNever;
  is_suspended_ = true;
}

void BrokerClient::resume() {
  if (!std::exchange(is_suspended_, false)) return;
  claim_.member.id = random_id();
  strand_.ring_by(greet_at_ = rpc::Clock::now());
}

void BrokerClient::attend() {
  listen_if_needed();
  events_.on_trouble(std::nullopt);
  call(attending_, "attend", rpc::Duration::max(),
       [](const rpc::Message&) { throw_malformed("a broker has answered an attendance"); });
  ask();
}

void BrokerClient::listen_if_needed() const {
  if (peer_context_.node->is_listening()) return;
  const std::optional<rpc::LinkStats> link = peer_context_.node->link(broker_);
  if (!link) throw rpc::Error(rpc::ErrorKind::kPeerLost, "the broker was lost");
  const std::string host = link->own_host.empty() ? "127.0.0.1" : link->own_host;
  peer_context_.node->listen(
      host.find(':') == std::string::npos ? fmt::format("{}:0", host) : fmt::format("[{}]:0", host),
      {});
}

void BrokerClient::ask() {
  call(asking_, "ask", rpc::Duration::max(), [this](const rpc::Message& reply) {
    ByteReader in(reply.body);
    View view = take_view(in);
    if (!claim_.wants(view)) throw_malformed("a broker's view is not for this member");
    claim_.enter(std::move(view));
    ask();
    events_.on_view(claim_.view);
  });
}

void BrokerClient::call(std::optional<rpc::Future>& slot, std::string_view verb,
                        rpc::Duration timeout, std::function<void(const rpc::Message&)> then) {
  cancel(slot);
  std::string body;
  put_claim(body, claim_);
  slot = peer_context_.node->submit(broker_, ServiceRouter::function(verb, kBroker), note(body),
                                    timeout);
  strand_.when_done(*slot, [this, &slot, then = std::move(then)](const rpc::Future& call) {
    if (slot != call) return;
    try {
      then(call.reply());
    } catch (const std::exception&) {
      hang_up();
      strand_.ring_by(greet_at_ = rpc::Clock::now() + kPauseAfterError);
      events_.on_trouble(BackgroundError::current());
    }
  });
}

}  // namespace oxcart
