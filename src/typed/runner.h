#pragma once

#include <functional>
#include <memory>

#include "oxcart/base/function_ref.h"
#include "oxcart/detail/call.h"
#include "runtime/dispatcher.h"
#include "typed/names.h"

namespace oxcart {

/// Runs a typed handler: on its worker, or on the host's executor.
class Runner : public std::enable_shared_from_this<Runner> {
 public:
  Runner(detail::Names names, std::function<void(detail::TypedCall&)> body,
         std::shared_ptr<Dispatcher> dispatcher)
      : names_(std::move(names)), body_(std::move(body)), dispatcher_(std::move(dispatcher)) {}

  void start(std::unique_ptr<Invocation> invocation, StartLock start_lock) const;

 private:
  class RunningGenerator;
  using Work = FunctionRef<void(std::unique_ptr<Invocation>)>;

  void dispatch(std::unique_ptr<Invocation> invocation, StartLock start_lock, Work work) const;
  void step(std::unique_ptr<Invocation> invocation,
            std::shared_ptr<RunningGenerator> generator) const;

  const detail::Names names_;
  const std::function<void(detail::TypedCall&)> body_;
  const std::shared_ptr<Dispatcher> dispatcher_;
};

}  // namespace oxcart
