#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <variant>
#include <vector>

#include "oxcart/rpc/error.h"
#include "oxcart/rpc/message.h"

namespace oxcart::rpc {

class CallState;

/// What a `LinkProtocol` leaves for its driver to do once the driver holds no lock.
struct Effects {
  /// An outgoing call has ended. `call` is whatever it was begun with.
  struct Ending {
    template <typename Outcome>
    Ending(std::shared_ptr<CallState> ended, Outcome&& with)
        : call(std::move(ended)), outcome(std::forward<Outcome>(with)) {}

    std::shared_ptr<CallState> call;
    std::variant<Message, Error> outcome;
  };

  std::vector<Ending> ended;
  /// The frame's message is the next item of this call.
  CallState* item_for = nullptr;
  std::size_t calls_abandoned = 0;
  bool credit_returned = false;
  bool flows_resumed = false;
  /// The frame is a sound ask or release, which must be passed on to the `Budget`.
  bool is_for_budget = false;
};

}  // namespace oxcart::rpc
