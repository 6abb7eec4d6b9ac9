#pragma once

#include <functional>
#include <utility>

#include "oxcart/base/mutex.h"

namespace oxcart::rpc {

/// Has an object take part in every fork. It should be its owner's last member.
class ForkHook {
 public:
  /// None may throw, or make or destroy a hook.
  struct Steps {
    std::function<void()> before;
    std::function<void()> in_parent;
    std::function<void()> in_child;
  };

  /// A fork holds `mutex` throughout.
  ForkHook(Mutex& mutex, Steps steps);
  ForkHook(const ForkHook&) = delete;
  ForkHook& operator=(const ForkHook&) = delete;
  ~ForkHook();

 private:
  class Registry;

  Mutex& mutex_;
  const Steps steps_;
};

}  // namespace oxcart::rpc
