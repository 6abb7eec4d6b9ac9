#include "net/switchboard.h"

#include <algorithm>
#include <utility>

#include "net/socket.h"

namespace oxcart::rpc {
namespace {

// A sweep visits every call, so deadlines that are closer than this share one.
constexpr Duration kSweepAtMostEvery = std::chrono::milliseconds(2);

Hello own_hello(const NodeOptions& options, std::uint64_t instance) {
  return {options.name, instance, options.shared_memory ? kFeatureSharedMemory : 0, options.limits};
}

}  // namespace

Switchboard::Switchboard(Loop& loop, Hub& hub, Directory& directory, std::uint64_t instance)
    : loop_(loop),
      hub_(hub),
      directory_(directory),
      admission_(own_hello(hub.options, instance), directory),
      gate_(loop, hub.poller.gate_fd(), UV_READABLE, [&hub] { hub.poller.on_gate(); }),
      tick_(loop, hub.poller.tick_fd(), UV_READABLE, [&hub] { hub.poller.on_tick(); }),
      sweep_(loop, hub.sweep.fd(), UV_READABLE, [this] { sweep(); }) {}

Address Switchboard::listen(const Address& address, const Endpoint& endpoint) {
  Fd socket = listen_on(endpoint, address.to_string());
  if (address.is_unix()) {
    add_listener(std::move(socket), address.path);
    return address;
  }
  if (hub_.options.shared_memory && !listens_locally_) {
    add_listener(listen_on(local_endpoint(admission_.own().instance), "a local socket"), {});
    listens_locally_ = true;
  }
  Address bound = Endpoint::of_socket(socket.get()).to_address();
  add_listener(std::move(socket), {});
  return bound;
}

void Switchboard::add_listener(Fd socket, const std::string& socket_file) {
  listeners_.emplace_back(loop_, std::move(socket), socket_file,
                          [this](Fd accepted) { greet(std::move(accepted)); });
}

void Switchboard::greet(Fd socket) {
  std::list<std::optional<Greeter>> slot(1);
  slot.front().emplace(
      loop_, admission_, std::move(socket), Handshake::Role::kListener,
      [this, place = slot.begin()](const Hello&, const std::string&) { greeters_.erase(place); });
  greeters_.splice(greeters_.end(), slot);
}

void Switchboard::connect(const Address& address) {
  diallers_.try_emplace(address.to_string(), loop_, admission_, address);
}

void Switchboard::connect_to_self() {
  const Hello& own = admission_.own();
  const std::shared_ptr<Link> link = directory_.get(own.name);
  if (link->instance()) return;
  link->attach(make_self_stream(own.limits.max_shared_bytes), own.limits, own.instance);
}

void Switchboard::stop_connecting() {
  diallers_.clear();
  greeters_.clear();
  listeners_.clear();
}

void Switchboard::sweep() {
  hub_.sweep.clear();
  for (auto& [address, dialler] : diallers_) dialler.check_link();
  const std::string errors = dial_errors();
  const TimePoint now = Clock::now();
  TimePoint next = kNever;
  for (const auto& link : directory_.all()) next = std::min(next, link->sweep(now, errors));
  directory_.retire_idle();
  hub_.sweep.ring_by(std::max(next, Clock::now() + kSweepAtMostEvery));
}

std::string Switchboard::dial_errors() const {
  if (diallers_.empty()) return "no peer of that name is connected, and no address was dialled";
  std::string text;
  for (const auto& [address, dialler] : diallers_) {
    text += (text.empty() ? "dialled " : "; ") + dialler.status();
  }
  return text;
}

}  // namespace oxcart::rpc
