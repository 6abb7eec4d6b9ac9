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

class ItemSender;

/// One run of a handler, for a call or a batch of them. It takes one `reply` or `fail`, from any
/// thread and at any time. If it is destroyed without one, its calls fail.
class Invocation {
 public:
  virtual ~Invocation() = default;

  /// A tree whose root is `NodeKind::kArguments`. It can be taken once. A function with state finds
  /// that as the first positional argument, and replies with a tuple that starts with the new
  /// state.
  virtual Tree take_arguments() = 0;
  virtual Context context() const = 0;
  /// False when no caller is waiting any more.
  virtual bool wanted() const = 0;
  /// Advice for the function's author. Almost always empty.
  virtual std::string take_warning() { return {}; }
  /// Null unless it is the run of a generator, whose `reply` only ends the stream.
  virtual ItemSender* items() { return nullptr; }

  /// Never throws: a result that cannot be sent fails its calls.
  virtual void reply(const Tree& result) = 0;
  virtual void fail(const rpc::Error& error) = 0;
};

/// While a handler holds this lock, the function's next call does not start. It unlocks it once its
/// own work has begun, so that calls start in order on several workers too.
using StartLock = std::unique_lock<Mutex>;

/// Runs on a worker thread, with gradients off.
using Handler = std::function<void(std::unique_ptr<Invocation>, StartLock)>;

/// The part of an `Invocation` that sends a stream's items.
class ItemSender {
 public:
  /// Returns whether the reader has room for another. If not, the run must end or be suspended.
  /// Throws if the item cannot be sent.
  virtual bool send_item(const Tree& item) = 0;
  /// Gives the invocation, which is `self`, back to its function's queue. It is passed to `resume`
  /// when its turn has come and its reader has room, or once it is not wanted. If the peer has
  /// closed, that happens here and now.
  virtual void suspend(std::unique_ptr<Invocation> self, Handler resume) = 0;

 protected:
  ~ItemSender() = default;
};

/// An exception of the user's code, as its caller should see it.
rpc::Error remote_error(const std::exception& thrown);
/// The exception that is being handled, as a caller should see it.
rpc::Error current_error(bool may_have_run);

}  // namespace oxcart
