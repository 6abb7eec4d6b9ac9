#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/options.h"
#include "oxcart/rpc/stats.h"
#include "protocol/budget.h"
#include "protocol/effects.h"
#include "protocol/failure_detector.h"
#include "protocol/frame_decoder.h"
#include "protocol/frame_writer.h"
#include "protocol/function_list.h"
#include "protocol/handshake.h"
#include "protocol/incoming_calls.h"
#include "protocol/notice.h"
#include "protocol/outgoing_calls.h"

namespace oxcart::rpc {

/// All that passes between this peer and one other name, as a state machine with no I/O, threads
/// or clock. Bytes and the time go in; bytes and effects come out.
///
/// Two processes share one byte stream in each direction. On a socket it outlasts the connection:
/// the next one goes on from the byte where each end stopped reading, so nothing above the stream
/// sees a cut. When the stream does end, the calls in it fail, and the next one starts empty.
class LinkProtocol {
 public:
  enum class State : std::uint8_t {
    kDown,
    kOpening,  ///< Attached, but the other end's handshake may yet fail. No call is sent.
    kUp,
    kCut,
    kClosing,
  };

  /// An incoming call, which must get one `reply` or `fail`.
  struct RequestId {
    std::uint64_t stream = 0;
    CallId call = 0;
  };
  struct Arrival {
    RequestId request;
    TimePoint deadline;
    std::shared_ptr<const Flow> flow;
    CallMode mode = CallMode::kCall;
    std::shared_ptr<const Flow> items{};  ///< Null unless it is a streaming call.
  };

  static constexpr std::uint64_t kMayHaveReadAll = ~std::uint64_t{0};

  /// Its calls get the ids after `last_call`. If the peer `is_supervised`, a cut leaves them until
  /// `on_exit` says what has become of it, or `dead_after` passes.
  LinkProtocol(std::string peer, const Limits& own_limits, CallId last_call = 0,
               bool is_supervised = false);

  State state() const { return state_; }
  bool is_supervised() const { return is_supervised_; }
  /// Why the connection was last cut, or the stream last ended.
  const std::string& last_error() const { return last_error_; }
  /// Whether that was no fault: a peer was closed, or one connection gave way to another.
  bool was_orderly() const { return was_orderly_; }
  /// Counts the streams so far, or is 0 while there is none.
  std::uint64_t stream() const { return stream_ ? stream_count_ : 0; }
  /// The same, once the stream has been up. A call of `CallMode::kInSession` may begin only while
  /// this is what it is bound to, and then ends with the stream.
  std::uint64_t life() const { return outgoing_.is_open() ? stream() : 0; }
  /// Whether there is a stream to that very process.
  bool is_with(std::uint64_t instance) const;
  /// Whether it is with that process, and so healthy that dialling again would be pointless.
  bool is_sound(std::uint64_t instance, TimePoint now) const;

  // Connections. No thread may be reading this link's input during the first three.

  /// Decides on a handshake. It throws `Refused`, or gives up the present connection
  /// and returns how far it has read. Then `attach` or `forgo` must follow.
  ResumePoint accept(const Offer& offer, TimePoint now, Effects& effects);
  /// `sink` must last until the state is next `kCut` or `kDown`. Throws `Refused` if a later
  /// handshake has overtaken this one. Returns the decoder for the connection's input. A new stream
  /// opens with `functions`, so that the other end sends no call before it knows them.
  std::shared_ptr<FrameDecoder> attach(ByteSink& sink, const Agreement& agreement, Adopt adopt,
                                       TimePoint now, Effects& effects,
                                       std::span<const FunctionList::Change> functions = {});
  /// The other end will never read past `read_at_most`.
  void cut(std::string_view reason, TimePoint now, Effects& effects,
           std::uint64_t read_at_most = kMayHaveReadAll);
  /// The other peer's process has ended.
  void on_exit(std::string_view cause, Effects& effects);
  void forgo(std::uint64_t attempt);
  void on_redial(FailureDetector::Redial redial);
  /// Ends the stream, and tells the other end why if it can.
  void end(std::string_view reason, Effects& effects);
  /// This peer is closing: cancels its calls, and acts on no more frames.
  void say_goodbye(const Error& reason, TimePoint now, Effects& effects);

  /// Sends heartbeats and judges the other end. Returns when it is next needed.
  TimePoint tick(TimePoint now, Effects& effects);
  void flush(TimePoint now);

  // Input. Both throw `ProtocolError`, after which the stream must `end`.

  /// Returns nothing if the request is to be ignored. `abandoned` must live until the answer.
  std::optional<Arrival> receive_request(Frame& frame, std::atomic<bool>& abandoned, TimePoint now,
                                         Effects& effects);
  /// Takes any other frame.
  void receive(Frame& frame, TimePoint now, Effects& effects);
  /// Part of a frame has come.
  void on_heard(TimePoint now);

  // Calling and serving. `load` is the number of calls that this peer has yet to answer.

  OutgoingCalls& outgoing() { return outgoing_; }
  const OutgoingCalls& outgoing() const { return outgoing_; }
  void copy_borrowed(CallId id);
  const Limits& limits() const { return stream_ ? stream_->limits : own_limits_; }
  void reply(RequestId request, OutgoingMessage& message, std::uint32_t load, TimePoint now);
  void fail(RequestId request, const Error& error, std::uint32_t load, TimePoint now);
  void send_item(RequestId request, OutgoingMessage& message, TimePoint now);
  Request::Status why_abandoned(RequestId request);
  void list_functions(std::span<const FunctionList::Change> changes);
  /// It is ignored unless it is for the present stream.
  void carry_out(const Budget::Command& command);

  void send_notice(const Notice& notice);
  /// Returns the notices that have come over the present stream.
  std::vector<Notice> take_notices();
  /// The memory that notices hold until they are taken.
  std::uint64_t notice_bytes() const { return stream_ ? stream_->notice_bytes : 0; }
  /// Tells the other end, once in each stream, that this peer refuses new calls.
  void announce_drain();
  /// Whether the link is up, and the other end has not announced a drain.
  bool takes_calls() const { return state_ == State::kUp && !stream_->other_end_drains; }

  /// The other peer's unanswered calls: this one's, and those of others as it lately reported.
  std::uint64_t load(TimePoint now) const;
  /// Describes this link to a glob's router, and counts that as a turn for `Health`. Returns
  /// nothing unless it `takes_calls`.
  std::optional<Replica> as_replica(std::string_view function, TimePoint now);
  /// Whether a call in either direction is still awaited, or its answer is not written.
  bool is_busy() const;
  bool has_unwritten() const { return stream_ && stream_->writer.has_unwritten(); }
  /// Whether forgetting this object would lose nothing.
  bool is_idle() const { return !stream_ && !accepted_ && outgoing_.is_idle(); }
  /// The traffic of the present stream, and that of all streams so far.
  Traffic traffic() const;
  Traffic total_traffic() const { return past_traffic_ + traffic(); }

 private:
  struct StreamState {
    StreamState(const Agreement& agreement, Adopt adopt, TimePoint now);

    const std::uint64_t id;  // The handshake that began it.
    const std::uint64_t instance;
    const Limits limits;
    const bool resumable;
    const std::optional<std::uint64_t> ungranted;  // Set if both ends have `kFeatureGrants`.
    const bool has_modes;                          // Both ends have `kFeatureStreams`.
    std::uint64_t attempt;                         // The handshake of its latest connection.
    FrameWriter writer;
    const std::shared_ptr<FrameDecoder> decoder;
    SchemaTable schemas;
    IncomingCalls incoming;
    FailureDetector failure_detector;
    std::vector<Notice> notices;
    std::uint64_t notice_bytes = 0;
    TimePoint header_heard_at = kNever;            // When the header of an unfinished frame came.
    std::uint64_t placed_bytes = 0;                // Of the blocks that have come in the arena.
    std::uint64_t read_at_most = kMayHaveReadAll;  // By the other end.
    std::uint64_t others_load = 0;
    TimePoint load_expiry;
    bool has_announced_drain = false;
    bool other_end_drains = false;
  };

  // The handshake that has been accepted, and awaits the other end's verdict.
  struct AcceptedHandshake {
    std::uint64_t instance;
    std::uint64_t attempt;
  };

  void check_offer(const Offer& offer, TimePoint now) const;
  void drop_stream(std::string_view reason, Effects& effects);
  /// Returns when the frame's time left began to count.
  TimePoint begin_frame(const Frame& frame, TimePoint now, Effects& effects);
  void note_header_heard(TimePoint now);
  void end_frame(const Frame& frame);
  void receive_answer(Frame& frame, TimePoint now, Effects& effects);
  void receive_about_items(Frame& frame, TimePoint now, Effects& effects);
  void receive_notice(const Frame& frame, Effects& effects);
  void receive_about_grants(const Frame& frame, TimePoint now, Effects& effects);
  void open_transfer(const Frame& head, TimePoint heard_at);
  void answer(RequestId request, FrameHeader header, OutgoingMessage& message, TimePoint now);

  const std::string peer_;
  const Limits own_limits_;
  const bool is_supervised_;
  State state_ = State::kDown;
  std::unique_ptr<StreamState> stream_;
  std::uint64_t stream_count_ = 0;
  std::optional<AcceptedHandshake> accepted_;
  OutgoingCalls outgoing_;
  std::string last_error_;
  bool was_orderly_ = false;
  Traffic past_traffic_;
};

}  // namespace oxcart::rpc
