#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <variant>
#include <vector>

#include "oxcart/rpc/error.h"
#include "oxcart/rpc/message.h"
#include "oxcart/rpc/signal.h"
#include "protocol/session.h"

namespace oxcart::rpc {

/// The state behind a `Future`.
struct Call {
  CallId id = 0;
  Signal signal;
  std::atomic<bool> done{false};
  std::variant<Message, Error> outcome;  ///< Written once, before `done`.

  std::mutex mutex;  ///< Orders `done` against the callbacks.
  std::vector<std::function<void()>> callbacks;
};

}  // namespace oxcart::rpc
