#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string_view>

#include "oxcart/rpc/clock.h"
#include "oxcart/rpc/flow.h"
#include "oxcart/rpc/name_map.h"
#include "oxcart/rpc/recycling.h"
#include "oxcart/rpc/request.h"
#include "protocol/credit.h"
#include "protocol/effects.h"
#include "protocol/frame_writer.h"
#include "protocol/names.h"

namespace oxcart::rpc {

/// The calls that have come in over one stream.
///
/// A call holds its credit until its answer is acknowledged, so a caller that does not read cannot
/// go on calling. Answers may be far larger than calls, so a function's flow is paused while those
/// on their way fill the window too. The items of a streaming call have a flow of their own, which
/// is paused while those that its caller has not read fill `kItemWindow`.
class IncomingCalls {
 public:
  /// With `ungranted`, a function's calls need a grant to hold more than that.
  IncomingCalls(FrameWriter& writer, std::uint64_t window, std::optional<std::uint64_t> ungranted)
      : writer_(writer), window_(window), ungranted_(ungranted) {}
  IncomingCalls(const IncomingCalls&) = delete;
  IncomingCalls& operator=(const IncomingCalls&) = delete;

  // The methods that take a frame throw `ProtocolError` if it has no credit.

  /// The largest call that `function` has credit for.
  std::uint64_t room_for(std::string_view function) const;
  /// A long request holds credit from its head on, for the `bytes` that it has announced so far.
  void open_transfer(const Frame& head, std::uint64_t bytes, TimePoint deadline);
  /// These two ignore the slots of answers. The second returns the request's deadline.
  void update_transfer(std::uint16_t slot, std::uint64_t bytes);
  TimePoint close_transfer(std::uint16_t slot);
  /// `abandoned` is set if the caller gives up, and must live until the answer.
  std::shared_ptr<const Flow> add(const Frame& request, std::atomic<bool>& abandoned);

  /// Makes a call that has just been added a streaming one, and returns the flow of its items.
  std::shared_ptr<const Flow> add_items(CallId call);

  /// An unknown call is one whose answer has crossed its cancellation.
  void abandon(CallId call, Request::Status why, Effects& effects);
  void abandon_all(Effects& effects);
  Request::Status why_abandoned(CallId call);

  void grant(std::string_view function, std::uint64_t bytes);
  void on_released(std::string_view function, std::uint64_t bytes);

  /// `header` gives the kind, call and load.
  void answer(FrameHeader header, OutgoingMessage& message, TimePoint now);
  void on_answer_read(CallId call, Effects& effects);

  /// Does nothing if the caller has given up. The flow of the call's items must not be paused.
  void send_item(CallId call, OutgoingMessage& message, TimePoint now);
  void on_item_arrived(CallId call, std::uint32_t cost);
  /// Throws `ProtocolError` if that is more than has arrived.
  void on_items_read(CallId call, std::uint32_t cost, Effects& effects);

  /// While the connection is cut, the caller may be dead, so no call starts.
  void set_cut(bool is_cut, Effects& effects);
  /// Calls to reserved functions do not count.
  std::size_t unanswered() const { return unanswered_; }

 private:
  struct Function {
    Credit credit;
    std::uint64_t granted = 0;
    std::uint64_t answer_bytes = 0;
    std::shared_ptr<Flow> flow = std::make_shared<Flow>();
  };

  using Entry = NameMap<Function>::Entry;

  struct Transfer {
    Entry* function;
    std::uint64_t bytes;
    TimePoint deadline;
  };

  // The costs are of items that the caller has not read.
  struct Items {
    Flow flow;
    std::uint64_t sent = 0;
    std::uint64_t arrived = 0;
  };

  struct Incoming {
    Entry* function;
    std::uint64_t bytes;
    std::int32_t priority;
    std::atomic<bool>* abandoned;  // Null once it is answered.
    std::uint64_t answer_bytes = 0;
    Request::Status status = Request::Status::kWanted;
    std::shared_ptr<Items> items{};  // Null unless it is a streaming call.
  };

  std::uint64_t limit_of(std::string_view name, std::uint64_t granted) const;
  void take_credit(Entry& entry, std::uint64_t bytes);
  void drop_if_idle(const Entry& entry);
  bool should_pause(const Function& function) const {
    return is_cut_ || function.answer_bytes > window_;
  }
  void update_flow(const Function& function, Effects& effects) const;

  FrameWriter& writer_;
  const std::uint64_t window_;
  const std::optional<std::uint64_t> ungranted_;
  NameMap<Function> functions_;
  std::map<std::uint16_t, Transfer> transfers_;
  RecycledMap<CallId, Incoming> calls_;
  std::size_t unanswered_ = 0;
  bool is_cut_ = false;
};

}  // namespace oxcart::rpc
