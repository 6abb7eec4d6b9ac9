#pragma once

#include <bitset>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "oxcart/rpc/clock.h"
#include "protocol/frame.h"
#include "protocol/outbox.h"
#include "protocol/schema_table.h"
#include "protocol/send_window.h"

namespace oxcart::rpc {

/// Turns messages into frames, and decides their order.
///
/// Little is put into the outbox ahead of the sink, since nothing overtakes what is there. The rest
/// waits in lanes, by function or queue and by priority. Those of the highest priority share the
/// link byte for byte, and a long message goes in pieces, so it delays another lane by one piece at
/// most.
class FrameWriter {
 public:
  /// What a request, an item, a reply or an error needs besides its content.
  struct Envelope {
    FrameHeader header;  ///< Its kind, call, priority and load.
    std::string_view function;
    TimePoint deadline = kNever;
    QueueId queue = kOwnQueue;
    bool is_streamed = false;  ///< It is an item, or the answer that follows a call's items.
  };

  /// A message that is wholly in the stream.
  struct Receipt {
    std::uint64_t end;
    CallId call;
    bool is_request;
    std::uint32_t item_cost = 0;  ///< Zero unless it is an item.
  };

  explicit FrameWriter(bool resumable) : outbox_(resumable) {}
  FrameWriter(const FrameWriter&) = delete;
  FrameWriter& operator=(const FrameWriter&) = delete;

  /// With no sink, frames are kept for the next one. `position` is how far its other end has read.
  void attach(ByteSink& sink, std::uint64_t position, TimePoint now);
  void detach() { sink_ = nullptr; }
  bool is_attached() const { return sink_ != nullptr; }

  /// `more_soon` hints that other frames will follow, with which this one may share a write.
  void send(const Envelope& envelope, OutgoingMessage& message, bool more_soon, TimePoint now);
  /// For the frames that carry no message. They wait in no lane.
  void send_now(FrameKind kind, CallId call = 0, std::string_view body = {});
  /// `rest` is the name or the body that `header` announces.
  void send_now(const FrameHeader& header, std::string_view rest);
  /// For the four frames that are about a function's grant.
  void send_about(std::string_view function, FrameKind kind, std::uint64_t bytes = 0,
                  std::int32_t priority = 0);
  /// Sorts the waiting requests into lanes anew, because their functions' queues have changed.
  void regroup(const std::function<QueueId(std::string_view function)>& queue_of);
  /// Takes back a request, unless all of it is in the stream. The other end then never acts on it.
  bool withdraw(CallId call);
  /// Ends the stream with a goodbye, after the waiting messages or in their place.
  void finish(TimePoint now);
  void finish_now(std::string_view reason);
  /// Writes what it can, within one turn.
  void flush(TimePoint now);
  void copy_borrowed(CallId call) { outbox_.copy_borrowed(call); }

  /// Sets the acknowledgement that frames carry from now on.
  void set_received(std::uint64_t position) { received_ = position; }
  std::uint64_t received() const { return received_; }
  std::uint64_t unreported() const { return received_ - reported_; }
  /// Takes the other end's acknowledgement, and passes on the receipts that it covers.
  template <typename OnRead>
  void acknowledge(std::uint64_t position, TimePoint now, const OnRead& on_read) {
    const bool was_held_up = outbox_.held() >= window_.bytes() && sink_ != nullptr;
    outbox_.acknowledge(position);
    window_.on_acknowledged(position, now);
    if (was_held_up) sink_->on_flushed(ByteSink::Backlog::kPaused);
    while (!timeouts_.empty() && timeouts_.front().position < position) timeouts_.pop_front();
    for (; !receipts_.empty() && receipts_.front().end <= position; receipts_.pop_front()) {
      on_read(receipts_.front());
    }
  }
  const std::deque<Receipt>& unacknowledged() const { return receipts_; }

  /// Counts the frames, and the blocks that they placed in the arena.
  std::uint64_t bytes_sent() const { return outbox_.end() + placed_bytes_; }
  const Outbox& outbox() const { return outbox_; }
  bool has_waiting() const { return !order_.empty(); }
  bool has_unwritten() const { return has_waiting() || outbox_.unwritten() > 0; }

 private:
  // A long message that is under way.
  struct Transfer {
    std::uint16_t slot;
    std::deque<OutgoingBlock> parts;
    std::uint64_t left;
  };

  struct QueuedMessage {
    FrameHeader header;
    std::string function;
    TimePoint deadline;
    OutgoingMessage message;
    std::unique_ptr<Transfer> transfer{};  // Only at the front of a lane.
  };

  // The requests of a lane keep their order, and so do the items and the answer of a streaming
  // call, which has a lane to itself. Other answers have no order, so short ones need not wait.
  enum class Traffic : std::uint8_t { kRequests, kShortAnswers, kLongAnswers, kItems };
  // The name is empty unless the function is a queue of its own.
  using LaneKey = std::tuple<std::int32_t, Traffic, QueueId, std::string>;
  using Lane = std::list<QueuedMessage>;
  using Lanes = std::map<LaneKey, Lane>;

  // Where in the stream a request says how much time it has left.
  struct Timeout {
    std::uint64_t position;
    TimePoint deadline;
  };

  // Falling priority, then the bytes that the lane has had, on a clock that all lanes share.
  using Place = std::pair<std::int64_t, std::uint64_t>;

  bool has_room() const;
  void wait_in_lane(const Envelope& envelope, OutgoingMessage& message);
  Lane& lane_for(const QueuedMessage& queued, QueueId queue, bool is_streamed = false);
  bool emit_next(TimePoint now);
  void emit_from(Lane& lane, TimePoint now);
  FrameHeader stamp(FrameHeader header, TimePoint deadline, TimePoint now);
  void emit_whole(FrameHeader header, std::string_view function, OutgoingMessage& message,
                  ByteSink* sink);
  void start_transfer(QueuedMessage& queued, FrameHeader header);
  void emit_piece(Transfer& transfer, CallId call);
  void emit_bare(FrameHeader header, std::string_view rest = {});
  void end_transfer(QueuedMessage& queued);
  void abort_transfer(QueuedMessage& queued);
  std::string_view table_of(const OutgoingMessage& message);
  void record(const FrameHeader& header, const OutgoingMessage& message);
  void write_out(ByteSink::Backlog otherwise);

  Outbox outbox_;
  SendWindow window_;
  ByteSink* sink_ = nullptr;
  SchemaTable schemas_;
  std::vector<BlockEntry> table_;
  std::deque<Receipt> receipts_;
  std::deque<Timeout> timeouts_;  // Of the requests that may have to be sent again.
  std::uint64_t placed_bytes_ = 0;
  std::uint64_t received_ = 0;
  std::uint64_t reported_ = 0;

  Lanes lanes_;
  std::multimap<Place, Lanes::iterator> order_;
  std::map<std::int64_t, std::uint64_t> clocks_;  // By falling priority, while it has lanes.
  std::unordered_map<CallId, std::pair<Lane*, Lane::iterator>> waiting_requests_;
  std::bitset<kTransferSlots> slots_;
  enum class End : std::uint8_t { kOpen, kFinishing, kFinished } end_ = End::kOpen;
};

}  // namespace oxcart::rpc
