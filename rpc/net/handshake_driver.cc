#include "net/handshake_driver.h"

#include <fmt/format.h>

#include <system_error>
#include <utility>

#include "net/ownership.h"
#include "net/socket.h"
#include "transport/byte_stream.h"

namespace oxcart::rpc {

using Role = Handshake::Role;
using Step = Handshake::Step;

namespace {

std::string host_of(const Endpoint& endpoint) {
  return endpoint.family() == AF_UNIX || endpoint.is_loopback() ? "" : endpoint.to_address().host;
}

}  // namespace

HandshakeDriver::HandshakeDriver(Loop& loop, Admission& admission, Fd socket, Role role, Done done,
                                 Expectation expected)
    : loop_(loop),
      admission_(admission),
      limits_(admission.own().limits),
      done_(std::move(done)),
      expected_(std::move(expected)),
      socket_(std::move(socket)),
      is_unix_(Endpoint::of_socket(socket_.get()).family() == AF_UNIX),
      own_host_(host_of(Endpoint::of_socket(socket_.get()))),
      handshake_(role, admission.own(), admission.node_state().tls != nullptr),
      deadline_(loop, limits_.handshake_timeout, [this] {
        finish(Outcome::Kind::kFailed,
               fmt::format("no handshake within handshake_timeout, which is {:g} s",
                           in_seconds(limits_.handshake_timeout)));
      }) {
  // A listener speaks first, and a fresh socket is writable at once.
  watch(role == Role::kListener ? UV_WRITABLE : UV_READABLE);
}

void HandshakeDriver::watch(uv_poll_event event) {
  watch_.emplace(loop_, socket_.get(), event, [this] { on_ready(); });
}

void HandshakeDriver::on_ready() {
  Outcome outcome;
  try {
    watch_.reset();
    while (handshake_.step() != Step::kDone) {
      if (!advance()) {
        watch(UV_READABLE);
        return;
      }
    }
    hand_over();
  } catch (const AuthFailed& error) {
    outcome = {Outcome::Kind::kAuthFailed, error.what()};
  } catch (const Overtaken& error) {
    outcome = {Outcome::Kind::kHungUp, error.what()};
  } catch (const Refused& error) {
    outcome = {Outcome::Kind::kRefused, error.what()};
  } catch (const StreamEnded& error) {
    outcome = {Outcome::Kind::kHungUp, error.what()};
  } catch (const std::exception& error) {
    outcome = {Outcome::Kind::kFailed, error.what()};
  }
  finish(outcome.kind, std::move(outcome.error));
}

bool HandshakeDriver::advance() {
  switch (handshake_.step()) {
    case Step::kChallenge:
      send(handshake_.challenge());
      return true;
    case Step::kSecure:
      return secure();
    case Step::kGreet:
      greet();
      return true;
    case Step::kDecide:
      decide();
      return true;
    case Step::kRead:
    case Step::kDone:
      break;
  }
  std::string bytes(handshake_.wanted(), '\0');
  bytes.resize(tls_ ? tls_->read(bytes) : receive(bytes));
  handshake_.feed(bytes);
  return !bytes.empty();
}

bool HandshakeDriver::secure() {
  if (!tls_) {
    tls_ = std::make_unique<Tls>(admission_.node_state().tls, handshake_.role() == Role::kListener,
                                 [this](std::span<char> into) { return receive(into); });
  }
  bool is_up = false;
  try {
    is_up = tls_->handshake();
  } catch (const AuthFailed&) {
    send({});  // The alert.
    throw;
  }
  send({});
  if (is_up) handshake_.on_secured();
  return is_up;
}

void HandshakeDriver::greet() {
  if (admission_.is_for_one_user()) check_user();
  if (handshake_.role() == Role::kDialler) {
    const Hello& peer = handshake_.theirs();
    if (!expected_.name.empty() && peer.name != expected_.name) {
      throw Refused(fmt::format("the peer there is '{}'", peer.name));
    }
    if (admission_.is_linked(peer)) throw Overtaken("the two peers are linked already");
    if (move_to_local_socket()) return;
  }
  send(handshake_.greet());
}

// Either end of a link may call the other, so both check, before they say who they are.
void HandshakeDriver::check_user() {
  const bool is_listener = handshake_.role() == Role::kListener;
  const Owner owner = owner_of_other_end(socket_);
  if (owner == Owner::kThisUser) return;
  if (owner == Owner::kOtherHost && !is_listener && expected_.may_be_remote) return;
  const std::string reason = fmt::format(
      "without a token, a peer admits only its own user, and {}. Give both peers the same token, "
      "as with OXCART_TOKEN, or pass insecure=True to admit anyone",
      owner == Owner::kOtherUser   ? "these two belong to different users"
      : owner == Owner::kOtherHost ? "these two are on different hosts"
                                   : "the system cannot tell whether these two have the same one");
  if (is_listener) send(Handshake::refuse(reason));
  throw AuthFailed(reason);
}

// Only a Unix socket can carry shared memory. Reaching the listener's proves that it shares this
// host, and the handshake starts over there.
bool HandshakeDriver::move_to_local_socket() {
  if (is_unix_ || !handshake_.both_have(kFeatureSharedMemory)) return false;
  try {
    Fd local = start_connect(local_endpoint(handshake_.theirs().instance));
    if (!may_share_memory_over(local)) return false;
    socket_ = std::move(local);
  } catch (const std::system_error&) {
    return false;
  }
  is_unix_ = true;
  bytes_read_ = 0;
  tls_.reset();
  handshake_ = Handshake(Role::kDialler, admission_.own(), admission_.node_state().tls != nullptr);
  return true;
}

// TLS does not cover a descriptor, so one who relayed the socket could keep the memory. A process
// of this user could read the token itself, and gains nothing by that. And anyone may bind the name
// of a local socket whose listener is on another host.
bool HandshakeDriver::may_share_memory_over(const Fd& socket) const {
  const bool admits_anyone =
      admission_.node_state().tls == nullptr && admission_.node_state().options.insecure;
  return admits_anyone || owner_of_other_end(socket) == Owner::kThisUser;
}

void HandshakeDriver::decide() {
  try {
    reserved_ = admission_.accept(handshake_);
  } catch (const Overtaken&) {
    throw;
  } catch (const Refused& refusal) {
    send(Handshake::refuse(refusal.what()));
    throw;
  }
  // A stream that resumes stays on sockets. Only the follower knows by now whether it does.
  const bool is_open_to_it =
      handshake_.leads() ? !admission_.take_unmappable(handshake_.theirs())
                         : handshake_.they_sent_segment() && reserved_.resume_point.stream == 0;
  if (is_open_to_it && is_unix_ && handshake_.both_have(kFeatureSharedMemory) &&
      may_share_memory_over(socket_)) {
    try {
      if (!handshake_.leads()) map_inbound();
      outbound_ = Segment::create(handshake_.agreement().limits.max_shared_bytes);
    } catch (const std::system_error& error) {
      log_staying_on_socket(error);
    }
  }
  send(handshake_.accept(reserved_.resume_point, !!outbound_),
       outbound_ ? &outbound_->fd() : nullptr);
}

void HandshakeDriver::map_inbound() {
  // The kernel drops a descriptor that this process has no room for.
  if (!attachment_) throw std::system_error(EMFILE, std::generic_category(), "shared memory");
  inbound_ = Segment::map(attachment_, handshake_.agreement().limits.max_shared_bytes);
}

void HandshakeDriver::log_staying_on_socket(const std::exception& error) const {
  admission_.node_state().log(LogLevel::kWarning,
                              fmt::format("the link to '{}' stays on its socket: {}",
                                          handshake_.theirs().name, error.what()));
}

void HandshakeDriver::hand_over() {
  const Agreement agreement = handshake_.agreement();
  Link::Hosts hosts{own_host_, is_unix_ ? "" : host_of(other_end(socket_))};
  std::unique_ptr<ByteStream> stream;
  if (outbound_ && handshake_.they_sent_segment()) {
    if (agreement.resumes) throw ProtocolError("a stream cannot resume in shared memory");
    try {
      if (!inbound_) map_inbound();
    } catch (const std::system_error& error) {
      admission_.note_unmappable(handshake_.theirs());
      log_staying_on_socket(error);
      throw;
    }
    stream = make_shm_stream(std::move(socket_), outbound_, inbound_);
  } else {
    stream = make_socket_stream(std::move(socket_), is_unix_ ? "unix" : "tcp");
    if (tls_) stream = make_tls_stream(std::move(stream), std::move(tls_));
  }
  reserved_.link->attach(std::move(stream), agreement, std::move(hosts));
}

void HandshakeDriver::finish(Outcome::Kind kind, std::string error) {
  const Done done = std::move(done_);
  done({kind, std::move(error), handshake_.theirs()});
}

std::size_t HandshakeDriver::receive(std::span<char> into) {
  if (into.size() > limits_.max_handshake_bytes - bytes_read_) {
    throw ProtocolError(fmt::format("the handshake is past max_handshake_bytes, which is {}",
                                    limits_.max_handshake_bytes));
  }
  const std::size_t count = receive_some(socket_, into, attachment_);
  bytes_read_ += count;
  return count;
}

void HandshakeDriver::send(std::string_view record, const Fd* attachment) {
  if (tls_) tls_->write(record);
  send_record(socket_, tls_ ? std::exchange(tls_->output(), {}) : std::string(record), attachment);
}

}  // namespace oxcart::rpc
