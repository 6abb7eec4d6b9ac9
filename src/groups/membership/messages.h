#pragma once

#include <optional>
#include <string_view>
#include <variant>

#include "groups/membership/view.h"

// A member's requests to its broker.

namespace oxcart::wire {

inline constexpr std::string_view kBrokerService = "broker";

/// Finds the broker, which answers at once and has no use for the status.
struct GreetBroker {
  static constexpr std::string_view kVerb = "greet";
  static void fields(auto& self, auto& io) { io.optional(self.status); }

  std::optional<MemberStatus> status;
};

/// It is never answered. The member is present for as long as the call lasts.
struct Attend : MemberStatus {
  static constexpr std::string_view kVerb = "attend";
};

/// It is answered with the next `View` that the member `wants`.
struct AskForView : MemberStatus {
  static constexpr std::string_view kVerb = "ask";
};

using BrokerRequest = std::variant<GreetBroker, Attend, AskForView>;

}  // namespace oxcart::wire
