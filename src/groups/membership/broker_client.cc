#include "groups/membership/broker_client.h"

#include <chrono>
#include <exception>
#include <utility>

#include "groups/membership/messages.h"

namespace oxcart {
namespace {

using namespace std::chrono_literals;

// It is short because the error of a greeting that times out says why the broker has no link.
constexpr Duration kGreetWithin = 500ms;
constexpr Duration kPauseBeforeGreeting = 50ms;

void cancel(std::optional<rpc::Future>& slot) {
  if (const auto call = std::exchange(slot, std::nullopt)) call->cancel();
}

}  // namespace

BrokerClient::BrokerClient(const PeerContext& peer_context, SerialExecutor& executor,
                           std::string broker, MemberStatus status, Events events)
    : peer_context_(peer_context),
      executor_(executor),
      broker_(std::move(broker)),
      events_(std::move(events)),
      status_(std::move(status)) {}

template <typename Request>
void BrokerClient::call(std::optional<rpc::Future>& slot, Duration timeout,
                        std::function<void(const rpc::Message&)> then) {
  cancel(slot);
  slot = peer_context_.submit(broker_, wire::kBrokerService, Request{status_}, timeout);
  when_done(*slot, executor_, [this, &slot, then = std::move(then)](const rpc::Future& call) {
    if (slot != call) return;
    try {
      then(call.reply());
    } catch (const std::exception&) {
      cancel_calls();
      executor_.alarm_by(greet_at_ = Clock::now() + kPauseBeforeGreeting);
      events_.on_error(BackgroundError::current());
    }
  });
}

void BrokerClient::advance(TimePoint now) {
  executor_.assert_current();
  if (now < greet_at_) return executor_.alarm_by(greet_at_);
  greet_at_ = kNever;
  call<wire::GreetBroker>(greeting_, kGreetWithin, [this](const rpc::Message&) { attend(); });
}

void BrokerClient::ask_for_new_view() {
  executor_.assert_current();
  status_.needs_new_view = true;
  if (attending_) ask();
}

void BrokerClient::suspend() {
  executor_.assert_current();
  cancel_calls();
  greet_at_ = kNever;
  is_suspended_ = true;
}

void BrokerClient::resume() {
  executor_.assert_current();
  if (!std::exchange(is_suspended_, false)) return;
  status_.member.id = random_id();
  executor_.alarm_by(greet_at_ = Clock::now());
}

void BrokerClient::cancel_calls() {
  for (auto* slot : {&greeting_, &attending_, &asking_}) cancel(*slot);
}

void BrokerClient::attend() {
  peer_context_.listen_towards(broker_);
  events_.on_error(std::nullopt);
  call<wire::Attend>(attending_, Duration::max(), [](const rpc::Message&) {
    throw_malformed("a broker has answered a call that it should hold");
  });
  ask();
}

void BrokerClient::ask() {
  call<wire::AskForView>(asking_, Duration::max(), [this](const rpc::Message& reply) {
    auto view = wire::read_reply<View>(reply);
    if (!status_.wants(view)) throw_malformed("a broker's view is not for this member");
    status_.enter(std::move(view));
    ask();
    events_.on_view(status_.view);
  });
}

}  // namespace oxcart
