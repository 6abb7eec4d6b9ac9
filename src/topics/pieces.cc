#include "topics/pieces.h"

#include <algorithm>
#include <array>
#include <utility>

namespace oxcart {
namespace {

// Each relay delays a value by one piece, but a stream's window holds as few as two.
std::uint64_t piece_bytes(std::uint64_t size) {
  return std::clamp<std::uint64_t>(size / 16, 256 << 10, 2 << 20);
}

}  // namespace

PieceSender::PieceSender(wire::Pieces wanted, std::unique_ptr<rpc::Request>& request)
    : wanted_(std::move(wanted)) {
  if (request->mode() != rpc::CallMode::kStream) throw_malformed("pieces need a streaming call");
  request_ = std::move(request);
}

bool PieceSender::wants(const TopicValue& value) const {
  return value.snapshot && value.version.publisher_id == wanted_.known.publisher_id &&
         value.version.serial > wanted_.known.serial;
}

bool PieceSender::resumes(const TopicValue& value) const {
  return wants(value) && value.version.serial == wanted_.partial_serial &&
         wanted_.offset < value.snapshot->bytes().size();
}

void PieceSender::begin(TopicValue value) {
  offset_ = resumes(value) ? wanted_.offset : 0;
  if (value.snapshot) wanted_.partial_serial = 0;
  value_ = std::move(value);
}

std::uint64_t PieceSender::send(std::uint64_t available) {
  const std::string_view bytes = value_.snapshot->bytes();
  const std::uint64_t start = offset_;
  while (offset_ < available && !is_over() && !request_->item_flow().is_paused()) {
    const wire::Packet head = wire::write(wire::Piece{value_.version, bytes.size(), offset_});
    const std::array blocks{
        bytes.substr(offset_, std::min(piece_bytes(bytes.size()), available - offset_))};
    request_->send_item({{}, head.body, blocks, value_.snapshot});
    offset_ += blocks[0].size();
  }
  if (offset_ == bytes.size()) request_->reply({});
  return offset_ - start;
}

bool PieceSender::is_over() {
  if (!request_->answered() && !request_->wanted(Clock::now())) request_->drop();
  return request_->answered();
}

void PieceRelay::serve(const wire::Pieces& wanted, std::unique_ptr<rpc::Request>& request) {
  const Lock lock(mutex_);
  senders_.emplace_back(wanted, request);
  advance_locked();
}

void PieceRelay::offer(const TopicValue& value, std::uint64_t available) {
  TopicValue dropped;  // Freeing it is slow, so that follows the unlock.
  const Lock lock(mutex_);
  if (partial_.snapshot && partial_.snapshot != value.snapshot) {
    for (PieceSender& sender : senders_) {
      if (sender.value().snapshot == partial_.snapshot)
        sender.begin({});  // It will never be whole.
    }
  }
  const bool is_whole = available == value.snapshot->bytes().size();
  if (is_whole) dropped = std::exchange(whole_, value);
  partial_ = is_whole ? TopicValue{} : value;
  available_ = available;
  advance_locked();
}

void PieceRelay::advance() {
  const Lock lock(mutex_);
  advance_locked();
}

void PieceRelay::advance_locked() {
  for (PieceSender& sender : senders_) {
    if (!sender.value().snapshot) {
      const TopicValue& best =
          sender.wants(partial_) && !sender.resumes(whole_) ? partial_ : whole_;
      if (!sender.wants(best)) continue;
      sender.begin(best);
    }
    const auto& snapshot = sender.value().snapshot;
    meter_->add(topic_, &TopicStats::bytes_served,
                sender.send(snapshot == partial_.snapshot ? available_ : snapshot->bytes().size()));
  }
  std::erase_if(senders_, [](PieceSender& sender) { return sender.is_over(); });
}

void PieceRelay::stop() {
  const Lock lock(mutex_);
  for (PieceSender& sender : senders_) {
    sender.fail({rpc::ErrorKind::kPeerLost, "the relay's subscription is closed"});
  }
  senders_.clear();
  whole_ = partial_ = {};
}

}  // namespace oxcart
