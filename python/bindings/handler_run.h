#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <optional>
#include <variant>

#include "flatten.h"
#include "oxcart/invocation.h"
#include "tensors.h"
#include "unflatten.h"

namespace oxcart::python {

namespace py = pybind11;

/// What a handler holds.
struct Served {
  py::object function;
  py::object peer;
  py::object stream;   ///< The CUDA stream that each call starts on, or None.
  py::object iterate;  ///< Makes an `OwnGenerator` of a streaming function's result, or is None.
  FlattenRules rules;
  Arrays arrays;
};

/// One run of a Python function. Its outcome is settled under the GIL, and sent without it.
class HandlerRun {
 public:
  HandlerRun(std::unique_ptr<Invocation> invocation, std::shared_ptr<const Served> served)
      : invocation_(std::move(invocation)), served_(std::move(served)) {}

  /// Nothing if the function must not start, which settles the run.
  std::optional<Arguments> start();
  /// Whether the function's result gives the items of a stream.
  bool streams(py::handle result) const {
    return is_stream() && (PyIter_Check(result.ptr()) != 0 || PyAsyncGen_CheckExact(result.ptr()));
  }
  /// Settles the run with any other result of the function.
  void finish(py::handle result);
  /// Settles it with what is to be sent: a result, an item, or None at a stream's end.
  void succeed(py::handle result);
  /// To free tensors takes time, which the caller need not wait for. So if the reply is going to
  /// take the GIL again anyway, it frees them then.
  void free_after_reply(Arguments arguments, py::handle result);
  void fail(py::handle exception);
  /// For a run that is not wanted.
  void cancel();

  py::tuple context() const;
  /// A run that is suspended is wanted until it has been resumed.
  bool wanted() const { return !invocation_ || invocation_->wanted(); }
  bool is_settled() const { return !std::holds_alternative<std::monostate>(outcome_); }

  // The rest are called without the GIL.

  /// Ends the run with its outcome. If it is suspended, `resume` does.
  void send();
  /// Sends the outcome as an item, and returns whether there is room for another. If it is an error
  /// or cannot be sent, the run stays settled with that error.
  bool send_item();
  /// See `ItemSender::suspend`.
  void suspend(Handler resume);
  void resume(std::unique_ptr<Invocation> invocation);

 private:
  bool is_stream() const { return invocation_->items() != nullptr; }
  void release_result();

  std::unique_ptr<Invocation> invocation_;
  std::shared_ptr<const Served> served_;
  std::variant<std::monostate, Flattened, rpc::Error> outcome_;
};

}  // namespace oxcart::python
