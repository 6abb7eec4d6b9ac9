#pragma once

#include <functional>
#include <optional>
#include <string>

#include "groups/membership/view.h"
#include "runtime/background_error.h"
#include "runtime/peer_context.h"

namespace oxcart {

/// Keeps a member present at its broker, and follows the broker's views. If a call fails, it starts
/// over from the greeting. Only the executor may use it, and it must outlive the executor's tasks.
class BrokerClient {
 public:
  struct Events {
    std::function<void(const View&)> on_view;
    /// Says why the broker cannot be reached, or gives nothing once it can.
    std::function<void(std::optional<BackgroundError>)> on_error;
  };

  BrokerClient(const PeerContext& peer_context, SerialExecutor& executor, std::string broker,
               MemberStatus status, Events events);

  const MemberStatus& status() const { return status_; }
  /// Does what is due, and sets the executor's alarm for the rest.
  void advance(TimePoint now);
  /// Asks for a new view in the place of the present one.
  void ask_for_new_view();
  /// Gives up this member's place, until `resume` joins again as a new member.
  void suspend();
  void resume();

 private:
  void attend();
  void ask();
  void cancel_calls();
  /// Replaces the call in `slot`. `then` gets its reply.
  template <typename Request>
  void call(std::optional<rpc::Future>& slot, Duration timeout,
            std::function<void(const rpc::Message&)> then);

  const PeerContext& peer_context_;
  SerialExecutor& executor_;
  const std::string broker_;
  const Events events_;
  MemberStatus status_;

  std::optional<rpc::Future> greeting_;
  std::optional<rpc::Future> attending_;
  std::optional<rpc::Future> asking_;
  TimePoint greet_at_{};
  bool is_suspended_ = false;
};

}  // namespace oxcart
