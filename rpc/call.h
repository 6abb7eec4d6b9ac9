#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "oxcart/base/mutex.h"
#include "oxcart/rpc/error.h"
#include "oxcart/rpc/message.h"
#include "oxcart/rpc/observer.h"
#include "oxcart/rpc/signal.h"
#include "protocol/frame.h"

namespace oxcart::rpc {

class Link;

/// The state behind a `Future`.
struct Call {
  struct Observation {
    std::shared_ptr<CallObserver> observer;
    std::string function;
    TimePoint start;
  };

  // Not defaulted, or `make_shared` would zero all of it first.
  Call() {}  // NOLINT(modernize-use-equals-default)

  std::unique_ptr<const Observation> observation;  ///< Null unless the node had an observer.
  Signal signal;
  std::atomic<bool> done{false};
  std::variant<Message, Error> outcome;  ///< Written once, before `done`.

  Mutex mutex;  ///< Orders `done` against the callbacks, and guards a move.
  CallId id = 0;
  std::shared_ptr<Link> moved_to;  ///< The match that it went to after waiting under a glob.
  std::vector<std::function<void()>> callbacks;
};

}  // namespace oxcart::rpc
