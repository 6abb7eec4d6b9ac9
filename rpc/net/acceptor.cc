#include "net/acceptor.h"

#include <fmt/format.h>

#include <utility>

#include "net/socket.h"

namespace oxcart::rpc {

Address Acceptor::listen(const Address& address, const Endpoint& endpoint) {
  Fd socket = listen_on(endpoint, address.to_string());
  if (address.is_unix()) {
    add_listener(std::move(socket), address.path);
    return address;
  }
  if (admission_.node_state().options.shared_memory && !listens_locally_) {
    add_listener(listen_on(local_endpoint(admission_.own().instance), "a local socket"), {});
    listens_locally_ = true;
  }
  Address bound = Endpoint::of_socket(socket.get()).to_address();
  add_listener(std::move(socket), {});
  return bound;
}

void Acceptor::add_listener(Fd socket, const std::string& socket_file) {
  listeners_.emplace_back(
      loop_, std::move(socket), socket_file,
      [this](Fd accepted) { start_handshake(std::move(accepted)); },
      [this](const std::string& error) { make_room(error); });
}

void Acceptor::start_handshake(Fd socket) {
  const std::uint64_t most = admission_.own().limits.max_handshakes;
  if (handshake_drivers_.size() >= most) {
    make_room(fmt::format("max_handshakes is {}", most));
  } else if (handshake_drivers_.size() >= descriptor_limit() / 4) {
    make_room("handshakes hold a quarter of the descriptors that `ulimit -n` allows");
  }
  const std::string caller = describe_other_end(socket);
  std::list<std::optional<HandshakeDriver>> slot(1);
  const auto done = [this, caller, place = slot.begin()](const HandshakeDriver::Outcome& outcome) {
    using Kind = HandshakeDriver::Outcome::Kind;
    // Diallers hang up when they move to the local socket, or find that they are linked already.
    if (outcome.kind != Kind::kLinked && outcome.kind != Kind::kHungUp &&
        !admission_.is_linked(outcome.peer)) {
      warn(fmt::format("turned away a connection from {}: {}", caller, outcome.error));
    }
    handshake_drivers_.erase(place);
  };
  slot.front().emplace(loop_, admission_, std::move(socket), Handshake::Role::kListener, done);
  handshake_drivers_.splice(handshake_drivers_.end(), slot);
}

// The oldest is the likeliest to be a stranger's, and a peer dials again.
void Acceptor::make_room(const std::string& why) {
  warn("there is no room for another connection: " + why);
  if (!handshake_drivers_.empty()) handshake_drivers_.pop_front();
}

// Anyone can cause these, so they must not fill the log.
void Acceptor::warn(const std::string& message) {
  const TimePoint now = Clock::now();
  if (now < quiet_until_) {
    ++unlogged_;
    return;
  }
  quiet_until_ = now + std::chrono::seconds(1);
  const std::uint64_t more = std::exchange(unlogged_, 0);
  admission_.node_state().log(
      LogLevel::kWarning,
      more == 0 ? message : fmt::format("{} ({} more since the last of these)", message, more));
}

}  // namespace oxcart::rpc
