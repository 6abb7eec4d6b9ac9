#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "groups/membership/view.h"
#include "runtime/background_error.h"
#include "runtime/peer_context.h"
#include "runtime/strand.h"

namespace oxcart {

inline constexpr std::string_view kBroker = "broker";  ///< The resident's name.

/// A member's dealings with its broker. "greet" finds it. "attend" is never answered, so the member
/// is present for as long as that call lasts. "ask" is answered with the next view.
///
/// It is used on the strand only, and must outlive that.
class BrokerClient {
 public:
  struct Events {
    std::function<void(const View&)> on_view;
    /// Why the broker cannot be reached, or nothing once it can.
    std::function<void(std::optional<BackgroundError>)> on_trouble;
  };

  BrokerClient(const PeerContext& peer_context, Strand& strand, std::string broker, Claim claim,
               Events events);

  const Claim& claim() const { return claim_; }
  /// Does what is due. The strand's alarm rings when there is more.
  void advance(rpc::TimePoint now);
  /// Asks for a new view in the place of this one.
  void complain();
  void hang_up();
  /// Gives up this member's place, until `resume` joins again as a new member.
  void suspend();
  void resume();

 private:
  void attend();
  void listen_if_needed() const;
  void ask();
  /// Puts a new call in `slot`. Its failure starts everything over.
  void call(std::optional<rpc::Future>& slot, std::string_view verb, rpc::Duration timeout,
            std::function<void(const rpc::Message&)> then);

  const PeerContext& peer_context_;
  Strand& strand_;
  const std::string broker_;
  const Events events_;
  Claim claim_;

  std::optional<rpc::Future> greeting_;
  std::optional<rpc::Future> attending_;
  std::optional<rpc::Future> asking_;
  rpc::TimePoint greet_at_{};
  bool is_suspended_ = false;
};

}  // namespace oxcart
