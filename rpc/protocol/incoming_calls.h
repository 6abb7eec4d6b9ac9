#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/flow.h"
#include "oxcart/rpc/name_map.h"
#include "protocol/call_map.h"
#include "protocol/credit.h"
#include "protocol/effects.h"
#include "protocol/frame_writer.h"
#include "protocol/names.h"

namespace oxcart::rpc {

/// The calls that have come in during one session.
///
/// A call holds its credit until its answer is acknowledged, so a caller that does not read cannot
/// go on calling. Answers may be far larger than calls, so a function's flow is paused while those
/// on their way fill the window too.
class IncomingCalls {
 public:
  IncomingCalls(FrameWriter& writer, std::uint64_t window) : writer_(writer), window_(window) {}
  IncomingCalls(const IncomingCalls&) = delete;
  IncomingCalls& operator=(const IncomingCalls&) = delete;

  /// The largest call that `function` has credit for. Like `add`, it throws `ProtocolError`.
  std::uint64_t room_for(std::string_view function) const;
  /// `abandoned` is set if the caller gives up, and must live until the answer.
  std::shared_ptr<const Flow> add(const Frame& request, std::atomic<bool>& abandoned);
  /// An unknown call is one whose answer has crossed its cancellation.
  void abandon(CallId call, Effects& effects);
  void abandon_all(Effects& effects);

  /// `header` gives the kind, call and load.
  void answer(FrameHeader header, Parcel& parcel, TimePoint now);
  void on_answer_read(CallId call, Effects& effects);

  /// While the connection is cut, the caller may be dead, so no call starts.
  void set_cut(bool is_cut, Effects& effects);
  /// But for calls to reserved functions.
  std::size_t unanswered() const { return unanswered_; }

 private:
  struct Function {
    Credit credit;
    std::uint64_t answer_bytes = 0;
    std::shared_ptr<Flow> flow = std::make_shared<Flow>();
  };

  struct Incoming {
    NameMap<Function>::Entry* function;
    std::uint64_t bytes;
    std::int32_t priority;
    std::atomic<bool>* abandoned;  // Null once it is answered.
    std::uint64_t answer_bytes = 0;
  };

  bool should_pause(const Function& function) const {
    return is_cut_ || function.answer_bytes > window_;
  }
  void update_flow(const Function& function, Effects& effects) const;

  FrameWriter& writer_;
  const std::uint64_t window_;
  NameMap<Function> functions_;
  CallMap<Incoming> calls_;
  std::size_t unanswered_ = 0;
  bool is_cut_ = false;
};

}  // namespace oxcart::rpc
