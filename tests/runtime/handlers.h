#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "oxcart/untyped.h"

namespace oxcart::test {

/// A handler that replies with what `function` returns, or fails with what it throws.
inline Handler make_handler(std::function<Tree(Tree)> function) {
  return [function = std::move(function)](std::unique_ptr<Invocation> invocation,
                                          StartLock start_lock) {
    if (start_lock) start_lock.unlock();
    try {
      invocation->reply(function(invocation->take_arguments()));
    } catch (...) {
      invocation->fail(current_error(true));
    }
  };
}

}  // namespace oxcart::test
