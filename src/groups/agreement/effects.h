#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "groups/agreement/messages.h"
#include "groups/membership/view.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

// The driver numbers the requests that arrive and the reductions that it proposes. The protocol
// numbers the calls that it makes.
enum class RequestId : std::uint64_t {};
enum class ReductionId : std::uint64_t {};
enum class GroupCallId : std::uint64_t {};

/// How a call has ended: with a reply, or with an error.
using CallOutcome = std::variant<rpc::Payload, rpc::Error>;

/// What the commit protocol leaves for its driver to do.
namespace effect {

/// Call the group's service on the peer `to`, and report the outcome.
struct StartCall {
  GroupCallId call;
  std::string to;
  std::string_view verb;
  wire::Packet packet;
  Duration timeout;
};

struct CancelCall {
  GroupCallId call;
};

struct Reply {
  RequestId request;
  wire::Packet packet{};
};

struct Refuse {
  RequestId request;
  rpc::Error error;
};

/// Serve a request of the present epoch that is no part of the commit protocol.
struct Forward {
  RequestId request;
  std::variant<wire::Post, wire::CountSamples, wire::ReportShare> message;
};

/// The member has moved to a view. If that is quorate, an epoch begins.
struct EnterView {
  View view;
  std::size_t rank;
};

/// The member has reached the coordinator, through which it can find the others without a broker.
struct EpochReady {};

struct EndEpoch {
  rpc::Error reason;  ///< A `kGroupChanged` that says why.
  rpc::Error error;   ///< For the work in flight. It is `reason` unless a retry would fail too.
};

/// The others go on without this member, which must give up its place at the broker.
struct Withdraw {
  std::string reason;
};

struct Warn {
  std::string message;
};

/// Move the reduction's data, after that of all earlier tickets, and then report holding it.
struct RunReduction {
  ReductionId reduction;
  std::uint64_t ticket;
  Tree outline;
  GroupFeatures features;
};

/// Hand over the result that is held. Each reduction ends in one `Commit` or one `Abort`.
struct Commit {
  ReductionId reduction;
};

struct Abort {
  ReductionId reduction;
  rpc::Error error;
};

}  // namespace effect

/// The effects that have yet to be carried out. Their order matters. One queue serves a member for
/// life, and events may add to it while the driver works through it.
class CommitEffects {
 public:
  using Effect = std::variant<effect::StartCall, effect::CancelCall, effect::Reply, effect::Refuse,
                              effect::Forward, effect::EnterView, effect::EpochReady,
                              effect::EndEpoch, effect::Withdraw, effect::Warn,
                              effect::RunReduction, effect::Commit, effect::Abort>;

  void add(Effect effect) { queue_.push_back(std::move(effect)); }

  template <typename Request>
  GroupCallId call(const Member& to, const Request& request, Duration timeout) {
    const auto call = GroupCallId{++last_call_};
    add(effect::StartCall{call, to.name, Request::kVerb, wire::write(request), timeout});
    return call;
  }

  std::optional<Effect> take() {
    if (queue_.empty()) return std::nullopt;
    std::optional<Effect> effect = std::move(queue_.front());
    queue_.pop_front();
    return effect;
  }

 private:
  std::deque<Effect> queue_;
  std::uint64_t last_call_ = 0;
};

}  // namespace oxcart
