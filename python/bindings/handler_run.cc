#include "handler_run.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <string>
#include <utility>

#include "errors.h"
#include "gil.h"

namespace oxcart::python {
namespace {

// NumPy's arrays have owners, and the buffers of tensors hold their storages.
bool holds_python_objects(const Flattened& result) {
  return !result.owners.empty() || !std::ranges::all_of(result.tree.leaves, [](const Leaf& leaf) {
    const auto* const value = std::get_if<Value>(&leaf);
    return value != nullptr && !std::holds_alternative<Opaque>(*value);
  });
}

void warn(const std::string& warning) {
  if (warning.empty() || PyErr_WarnEx(PyExc_UserWarning, warning.c_str(), 1) == 0) return;
  PyErr_WriteUnraisable(nullptr);  // A filter made it an error, which is not the callers'.
}

}  // namespace

std::optional<Arguments> HandlerRun::start() {
  try {
    Arguments arguments = unflatten_arguments(invocation_->take_arguments(), served_->arrays);
    warn(invocation_->take_warning());
    if (invocation_->wanted()) return arguments;
    outcome_ = rpc::Error(rpc::ErrorKind::kTimeout, "the call timed out before it could start");
  } catch (const py::error_already_set& error) {
    fail(exception_of(error));
  } catch (const std::exception&) {
    outcome_ = current_error(false);
  }
  return std::nullopt;
}

// A decorator may use a generator up or pass it on, so only its result shows which verb was right.
void HandlerRun::finish(py::handle result) {
  const auto refuse = [this](const char* why) {
    outcome_ = rpc::Error(rpc::ErrorKind::kOther, why, true);
  };
  if (served_->iterate.is_none()) return succeed(result);
  if (is_stream())
    return refuse("it is a plain function: use call() or submit() to get its result");
  if (PyGen_Check(result.ptr()) || PyAsyncGen_CheckExact(result.ptr())) {
    return refuse("it is a streaming function: use stream() to get its items");
  }
  succeed(result);
}

void HandlerRun::succeed(py::handle result) {
  const FlattenRules& rules = served_->rules;
  try {
    const bool is_named_tuple = rules.state >= StatePart::kFirst && PyTuple_Check(result.ptr()) &&
                                !PyTuple_CheckExact(result.ptr());
    outcome_ = is_named_tuple ? flatten(checked(PySequence_Tuple(result.ptr())), rules)
                              : flatten(result, rules);
  } catch (const EncodeError& error) {
    outcome_ = rpc::Error(rpc::ErrorKind::kEncode,
                          std::string("in the handler's result, ") + error.what(), true);
  }
}

void HandlerRun::free_after_reply(Arguments arguments, py::handle result) {
  auto* const reply = std::get_if<Flattened>(&outcome_);
  if (reply == nullptr || !holds_python_objects(*reply)) return;
  reply->owners.push_back(py::make_tuple(std::move(arguments.args), result));
  if (arguments.kwargs) reply->owners.push_back(std::move(arguments.kwargs));
}

void HandlerRun::fail(py::handle exception) {
  // CancelledError and SystemExit are how a handler is told that nobody waits for it.
  if (!py::isinstance(exception, PyExc_Exception) && !wanted()) return cancel();
  outcome_ = to_error(exception);
}

void HandlerRun::cancel() {
  outcome_ = rpc::Error(rpc::ErrorKind::kCancelled, "the handler was cancelled", true);
}

py::tuple HandlerRun::context() const {
  const Context context = invocation_->context();
  return py::make_tuple(served_->peer, context.callers, context.rows_per_call, context.slots);
}

void HandlerRun::send() {
  const std::unique_ptr<Invocation> invocation = std::move(invocation_);
  if (!invocation) return;
  if (const auto* error = std::get_if<rpc::Error>(&outcome_)) invocation->fail(*error);
  if (const auto* result = std::get_if<Flattened>(&outcome_)) {
    invocation->reply(result->tree);
    release_result();
  }
}

bool HandlerRun::send_item() {
  const auto* const item = std::get_if<Flattened>(&outcome_);
  if (item == nullptr) return false;
  bool has_room = false;
  std::optional<rpc::Error> error;
  try {
    has_room = invocation_->items()->send_item(item->tree);
  } catch (const std::exception&) {
    error = current_error(true);
  }
  release_result();
  if (error) outcome_ = std::move(*error);
  return has_room;
}

void HandlerRun::release_result() {
  std::optional<Gil> gil;
  if (holds_python_objects(std::get<Flattened>(outcome_))) gil.emplace();
  outcome_ = {};
}

void HandlerRun::suspend(Handler resume) {
  ItemSender& sender = *invocation_->items();
  sender.suspend(std::move(invocation_), std::move(resume));
}

void HandlerRun::resume(std::unique_ptr<Invocation> invocation) {
  invocation_ = std::move(invocation);
  if (is_settled()) send();
}

}  // namespace oxcart::python
