#pragma once

#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "oxcart/base/mutex.h"
#include "oxcart/context.h"
#include "oxcart/rpc/error.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

/// One run of a handler, for a call or a batch of them. It takes one `reply` or `fail`, from any
/// thread and at any time. If it is destroyed without one, its calls fail.
class Invocation {
 public:
  virtual ~Invocation() = default;

  /// A tree whose root is `NodeKind::kArguments`. It can be taken once.
  virtual Tree take_arguments() = 0;
  virtual Context context() const = 0;
  /// False when no caller is waiting any more.
  virtual bool wanted() const = 0;
  /// Advice for the function's author. Almost always empty.
  virtual std::string take_warning() { return {}; }

  /// Never throws: a result that cannot be sent fails its calls.
  virtual void reply(const Tree& result) = 0;
  virtual void fail(const rpc::Error& error) = 0;
};

/// While a handler holds this lock, the function's next call does not start. It unlocks it once its
/// own work has begun, so that calls start in order on several workers too.
using StartLock = std::unique_lock<Mutex>;

/// Runs on a worker thread, with gradients off.
using Handler = std::function<void(std::unique_ptr<Invocation>, StartLock)>;

/// An exception of the user's code, as its caller should see it.
rpc::Error remote_error(const std::exception& thrown);
/// The exception that is being handled, as a caller should see it.
rpc::Error current_error(bool may_have_run);

}  // namespace oxcart
