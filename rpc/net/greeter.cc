#include "net/greeter.h"

#include <system_error>
#include <utility>

#include "net/socket.h"
#include "transport/stream.h"

namespace oxcart::rpc {

Greeter::Greeter(Loop& loop, Admission& admission, Fd socket, Handshake::Role role, Done done)
    : loop_(loop),
      admission_(admission),
      done_(std::move(done)),
      socket_(std::move(socket)),
      is_unix_(Endpoint::of_socket(socket_.get()).family() == AF_UNIX),
      handshake_(role, admission.own()),
      deadline_(loop, std::chrono::seconds(10), [this] { finish("no handshake within 10 s"); }) {
  // A listener speaks first, and a fresh socket is writable at once.
  const uv_poll_event event = role == Handshake::Role::kListener ? UV_WRITABLE : UV_READABLE;
  watch_.emplace(loop_, socket_.get(), event, [this] { on_ready(); });
}

void Greeter::watch() {
  watch_.emplace(loop_, socket_.get(), UV_READABLE, [this] { on_ready(); });
}

void Greeter::on_ready() {
  std::string error;
  try {
    watch_.reset();
    while (handshake_.step() != Handshake::Step::kDone) {
      if (!advance()) {
        watch();
        return;
      }
    }
    hand_over();
  } catch (const std::exception& exception) {
    error = exception.what();
  }
  finish(error);
}

bool Greeter::advance() {
  switch (handshake_.step()) {
    case Handshake::Step::kGreet:
      if (!move_to_local_socket()) send_record(socket_, handshake_.greet());
      return true;
    case Handshake::Step::kDecide:
      decide();
      return true;
    case Handshake::Step::kRead:
    case Handshake::Step::kDone:
      break;
  }
  std::string bytes(handshake_.wanted(), '\0');
  bytes.resize(receive_some(socket_, bytes, attachment_));
  handshake_.feed(bytes);
  return !bytes.empty();
}

// Only a Unix socket can carry shared memory. Reaching the listener's proves that it shares this
// host, and the handshake starts over there.
bool Greeter::move_to_local_socket() {
  if (is_unix_ || !handshake_.both_have(kFeatureSharedMemory)) return false;
  try {
    socket_ = start_connect(local_endpoint(handshake_.theirs().instance));
  } catch (const std::system_error&) {
    return false;
  }
  is_unix_ = true;
  handshake_ = Handshake(Handshake::Role::kDialler, admission_.own());
  return true;
}

void Greeter::decide() {
  if (const std::optional<std::string> reason = admission_.objection(handshake_)) {
    send_record(socket_, Handshake::refuse(*reason));
    throw Refused(*reason);
  }
  if (handshake_.leads()) claim_ = admission_.claim(handshake_.theirs());
  if (is_unix_ && handshake_.both_have(kFeatureSharedMemory) &&
      (handshake_.leads() || handshake_.they_sent_segment())) {
    try {
      if (!handshake_.leads()) map_inbound();
      outbound_ = Segment::create(handshake_.agreed_limits().max_shared_bytes);
    } catch (const std::system_error&) {
      outbound_ = nullptr;  // With no memory to share, the link stays on the socket.
    }
  }
  send_record(socket_, handshake_.accept(!!outbound_), outbound_ ? &outbound_->fd() : nullptr);
}

void Greeter::map_inbound() {
  inbound_ = Segment::map(attachment_, handshake_.agreed_limits().max_shared_bytes);
}

void Greeter::hand_over() {
  if (!outbound_ || !handshake_.they_sent_segment()) {
    admission_.admit(handshake_, make_socket_stream(std::move(socket_), is_unix_ ? "unix" : "tcp"));
    return;
  }
  if (!inbound_) map_inbound();
  admission_.admit(handshake_, make_shm_stream(std::move(socket_), outbound_, inbound_));
}

void Greeter::finish(const std::string& error) {
  const Done done = std::move(done_);
  done(Hello(handshake_.theirs()), error);
}

}  // namespace oxcart::rpc
