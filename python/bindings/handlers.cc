#include "handlers.h"

#include <pybind11/stl.h>

#include <algorithm>
#include <memory>
#include <optional>
#include <utility>
#include <variant>

#include "bindings.h"
#include "errors.h"
#include "gil.h"
#include "modes.h"
#include "unflatten.h"
#include "values.h"

namespace oxcart::python {
namespace {

bool has_arrays(const Tree& tree) {
  return !std::ranges::all_of(tree.leaves,
                              [](const Leaf& leaf) { return std::holds_alternative<Value>(leaf); });
}

// NumPy's arrays have owners, and the buffers of tensors hold their storages.
bool holds_python_objects(const Flattened& result) {
  return !result.owners.empty() || has_arrays(result.tree);
}

// One run of a Python function. Its outcome is settled under the GIL, and sent without it.
class HandlerRun {
 public:
  HandlerRun(std::unique_ptr<Invocation> invocation, std::shared_ptr<const Served> served)
      : invocation_(std::move(invocation)), served_(std::move(served)) {}

  /// Nothing if the function must not start, which settles the run.
  std::optional<Arguments> start() {
    try {
      Arguments arguments = unflatten_arguments(invocation_->take_arguments(), served_->arrays);
      warn(invocation_->take_warning());
      if (invocation_->wanted()) return arguments;
      outcome_ = rpc::Error(rpc::ErrorKind::kTimeout, "the call timed out before it could start");
    } catch (const EncodeError&) {
      outcome_ = current_error(false);
    }
    return std::nullopt;
  }

  void succeed(py::handle result) {
    try {
      outcome_ = flatten(result, served_->rules);
    } catch (const EncodeError& error) {
      outcome_ = rpc::Error(rpc::ErrorKind::kEncode,
                            std::string("in the handler's result, ") + error.what(), true);
    }
  }

  /// To free tensors takes time, which the caller need not wait for. So if the reply is going to
  /// take the GIL again anyway, it frees them then.
  void free_after_reply(Arguments arguments, py::handle result) {
    auto* const reply = std::get_if<Flattened>(&outcome_);
    if (reply == nullptr || !holds_python_objects(*reply)) return;
    reply->owners.push_back(py::make_tuple(std::move(arguments.args), result));
    if (arguments.kwargs) reply->owners.push_back(std::move(arguments.kwargs));
  }

  void fail(py::handle exception) {
    // CancelledError and SystemExit are how a handler is told that nobody waits for it.
    if (!py::isinstance(exception, PyExc_Exception) && !wanted()) {
      outcome_ = rpc::Error(rpc::ErrorKind::kCancelled, "the handler was cancelled", true);
    } else {
      outcome_ = to_error(exception);
    }
  }

  py::tuple context() const {
    const Context context = invocation_->context();
    return py::make_tuple(served_->peer, context.callers, context.rows_per_call);
  }

  bool wanted() const { return invocation_->wanted(); }

  /// Without the GIL.
  void send() {
    const std::unique_ptr<Invocation> invocation = std::move(invocation_);
    if (const auto* error = std::get_if<rpc::Error>(&outcome_)) invocation->fail(*error);
    if (auto* result = std::get_if<Flattened>(&outcome_)) {
      invocation->reply(result->tree);
      if (!holds_python_objects(*result)) return;
      const Gil gil;
      outcome_ = {};
    }
  }

 private:
  static void warn(const std::string& warning) {
    if (warning.empty() || PyErr_WarnEx(PyExc_UserWarning, warning.c_str(), 1) == 0) return;
    PyErr_WriteUnraisable(nullptr);  // A filter made it an error, which is not the callers'.
  }

  std::unique_ptr<Invocation> invocation_;
  std::shared_ptr<const Served> served_;
  std::variant<std::monostate, Flattened, rpc::Error> outcome_;
};

thread_local const HandlerRun* current_run = nullptr;

void run_directly(HandlerRun& run, const Served& served, StartLock& start_lock) {
  try {
    // Torch lets go of the GIL here, and until `start_lock` ends no later call can overtake this
    // one.
    const TorchApi* const torch = imported_torch();
    if (torch != nullptr) reset_modes(*torch, served.stream);
    if (start_lock) start_lock.unlock();
    std::optional<Arguments> arguments = run.start();
    if (!arguments) return;
    // An argument may have been what imported torch.
    if (torch == nullptr && imported_torch() != nullptr) reset_modes(import_torch(), served.stream);
    current_run = &run;
    const py::object result = call_with(served.function, arguments->args, arguments->kwargs);
    current_run = nullptr;
    run.succeed(result);
    run.free_after_reply(std::move(*arguments), result);
  } catch (const py::error_already_set& error) {
    current_run = nullptr;
    run.fail(exception_of(error));
  }
}

// Destroying a run that is unanswered fails its calls, which takes locks.
struct DestroyWithoutGil {
  void operator()(HandlerRun* run) const {
    without_gil([run] { delete run; });
  }
};
using DeferredRun = std::unique_ptr<HandlerRun, DestroyWithoutGil>;

void send(HandlerRun& run) {
  without_gil([&run] { run.send(); });
}

}  // namespace

Handler make_direct_handler(Served function) {
  return [served = share(std::move(function))](std::unique_ptr<Invocation> invocation,
                                               StartLock start_lock) {
    attach_worker();
    HandlerRun run(std::move(invocation), served);
    {
      const Gil gil;
      run_directly(run, *served, start_lock);
    }
    if (start_lock) start_lock.unlock();
    run.send();
  };
}

std::function<Tree(const Pickled&)> make_mapping_opener(FlattenRules rules) {
  return [rules](const Pickled& mapping) {
    attach_worker();
    const Gil gil;
    try {
      return flatten_to_keep(from_value(mapping), rules);
    } catch (const py::error_already_set&) {
      throw EncodeError("cannot unpickle the " + mapping.type_name + ": " + current_message());
    }
  };
}

Handler make_deferred_handler(Served function) {
  return [served = share(std::move(function))](std::unique_ptr<Invocation> invocation,
                                               StartLock /*start_lock*/) {
    attach_worker();
    const Gil gil;
    call(served->function, DeferredRun(new HandlerRun(std::move(invocation), served)));
  };
}

void bind_handlers(py::module_& module) {
  // After `start` has returned None, or after `reply` or `fail`, a run must not be used again.
  py::class_<HandlerRun, DeferredRun>(module, "HandlerRun")
      .def("start",
           [](HandlerRun& run) -> py::object {
             if (const std::optional<Arguments> arguments = run.start()) {
               return py::make_tuple(arguments->args,
                                     arguments->kwargs ? arguments->kwargs : py::dict());
             }
             send(run);
             return py::none();
           })
      .def("context", &HandlerRun::context)
      .def("wanted", &HandlerRun::wanted)
      .def("reply",
           [](HandlerRun& run, py::handle result) {
             run.succeed(result);
             send(run);
           })
      .def("fail", [](HandlerRun& run, py::handle exception) {
        run.fail(exception);
        send(run);
      });

  module.def("current_context", []() -> py::object {
    return current_run != nullptr ? py::object(current_run->context()) : py::none();
  });
}

}  // namespace oxcart::python
