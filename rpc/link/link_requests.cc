// The serving side of a `Link`.

#include <fmt/format.h>

#include <array>
#include <utility>

#include "link/link.h"

namespace oxcart::rpc {

void Link::receive_request(const Connection& from, Frame& frame) {
  auto request = std::make_unique<Request>(shared_from_this());
  request->arrival_ = Clock::now();
  std::optional<LinkProtocol::Arrival> arrival;
  HeldLock lock(mutex_);
  if (&from != connection_.get()) return;
  Effects effects;
  update(lock, effects, [&](Effects&) OXCART_REQUIRES(mutex_) {
    arrival = protocol_.receive_request(frame, request->abandoned_, request->arrival_, effects);
    ++calls_received_;
  });
  if (!arrival) return;
  request->is_load_ = !is_reserved(frame.name);
  if (request->is_load_) ++node_state_->unanswered;
  request->stream_ = arrival->request.stream;
  request->call_ = arrival->request.call;
  request->deadline_ = arrival->deadline;
  request->flow_ = std::move(arrival->flow);
  request->mode_ = arrival->mode;
  request->may_move_ = (frame.header.load & kMayMove) != 0;
  request->item_flow_ = std::move(arrival->items);
  request->priority_ = frame.header.priority;
  request->message_ = std::move(frame.message);
  // The handlers that are finishing may need this peer's own functions.
  if (node_state_->draining.load() && !is_own()) {
    request->fail(Error(ErrorKind::kPeerLost,
                        fmt::format("the peer '{}' is closing", node_state_->options.name)));
    return;
  }
  // The name lies in the request's storage, which the service may free while it still needs it.
  std::array<char, kMaxNameBytes> name;
  node_state_->service->on_request({name.data(), frame.name.copy(name.data(), name.size())},
                                   std::move(request));
}

std::uint32_t Link::count_answer(const Request& request) const {
  return request.is_load_ ? --node_state_->unanswered : node_state_->unanswered.load();
}

bool Link::reply(const Request& request, const Payload& payload, TimePoint now) {
  if (node_state_->inherited()) return true;
  const LinkProtocol::RequestId id{request.stream_, request.call_};
  const HeldLock lock(mutex_);
  if (const auto bytes = message_bytes(payload); bytes > protocol_.limits().max_message_bytes) {
    protocol_.fail(id, too_large(bytes, protocol_.limits(), true), count_answer(request), now);
    return false;
  }
  // A socket's send window times its round trips from `now`, which is from before the encoding.
  if (connection_ && connection_->is_socket()) now = Clock::now();
  OutgoingMessage message = prepare(payload, Blocks::kCopied, now);
  protocol_.reply(id, message, count_answer(request), now);
  return true;
}

bool Link::send_item(const Request& request, const Payload& payload, TimePoint now) {
  if (node_state_->inherited()) return true;
  const LinkProtocol::RequestId id{request.stream_, request.call_};
  const HeldLock lock(mutex_);
  if (const auto bytes = message_bytes(payload); bytes > protocol_.limits().max_message_bytes) {
    protocol_.fail(id, too_large(bytes, protocol_.limits(), true), count_answer(request), now);
    return false;
  }
  if (connection_ && connection_->is_socket()) now = Clock::now();
  OutgoingMessage message = prepare(payload, Blocks::kCopied, now);
  protocol_.send_item(id, message, now);
  return true;
}

void Link::fail(const Request& request, const Error& error) {
  if (node_state_->inherited()) return;
  const bool is_refusal = error.kind() == ErrorKind::kNoSuchFunction ||
                          (error.kind() == ErrorKind::kPeerLost && !error.may_have_run());
  if (is_refusal && request.is_load_) ++node_state_->refused;
  const HeldLock lock(mutex_);
  protocol_.fail({request.stream_, request.call_}, error, count_answer(request), Clock::now());
}

Request::Status Link::why_abandoned(const Request& request) {
  if (node_state_->inherited()) return Request::Status::kCallerLost;
  const HeldLock lock(mutex_);
  return protocol_.why_abandoned({request.stream_, request.call_});
}

void Link::list_functions(std::span<const FunctionList::Change> changes) {
  const HeldLock lock(mutex_);
  protocol_.list_functions(changes);
}

void Link::tell_budget(std::uint64_t stream, const Frame& frame) {
  const std::uint64_t bytes = frame.header.call;
  if (frame.header.kind == FrameKind::kRelease) {
    return node_state_->budget.release(*this, stream, frame.name, bytes);
  }
  Lock lock(node_state_->functions_mutex);
  const FunctionList::Entry listed = node_state_->functions.find(frame.name);
  lock.unlock();
  node_state_->budget.ask(*this, stream, frame.name,
                          {bytes, frame.header.priority, listed.min_calls, listed.workers});
}

void Link::deliver(const Budget::Command& command) {
  const HeldLock lock(mutex_);
  protocol_.carry_out(command);
}

}  // namespace oxcart::rpc
