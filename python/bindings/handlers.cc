#include "handlers.h"

#include <memory>
#include <optional>
#include <utility>

#include "bindings.h"
#include "errors.h"
#include "gil.h"
#include "modes.h"

namespace oxcart::python {
namespace {

thread_local const HandlerRun* current_run = nullptr;

// While it lives, `oxcart.context()` describes the run.
struct Serving {
  explicit Serving(const HandlerRun& run) { current_run = &run; }
  Serving(const Serving&) = delete;
  Serving& operator=(const Serving&) = delete;
  ~Serving() { current_run = nullptr; }
};

using Items = std::shared_ptr<PythonRef>;

// For a stream, it returns the `OwnGenerator`, and the run is not settled.
Items run_directly(HandlerRun& run, const Served& served, StartLock& start_lock) {
  try {
    // This may let go of the GIL, and until `start_lock` ends no later call can overtake this one.
    const TorchApi* const torch = imported_torch();
    if (torch != nullptr) reset_modes(*torch, served.stream);
    if (start_lock) start_lock.unlock();
    std::optional<Arguments> arguments = run.start();
    if (!arguments) return nullptr;
    // An argument may have been what imported torch.
    if (torch == nullptr && imported_torch() != nullptr) reset_modes(import_torch(), served.stream);
    const Serving serving(run);
    const py::object result = call_with(served.function, arguments->args, arguments->kwargs);
    if (run.streams(result)) return std::make_shared<PythonRef>(call(served.iterate, result));
    run.finish(result);
    run.free_after_reply(std::move(*arguments), result);
  } catch (const py::error_already_set& error) {
    run.fail(exception_of(error));
  }
  return nullptr;
}

// Settles the run with its next item, or with its end. Returns whether that is an item.
bool take_item(HandlerRun& run, const Served& served, py::handle items) {
  const Gil gil;
  const Serving serving(run);
  try {
    if (const TorchApi* const torch = imported_torch()) reset_modes(*torch, served.stream);
    if (!run.wanted()) {
      run.cancel();
      return false;
    }
    run.succeed(call_fast(items));
    return true;
  } catch (const py::error_already_set& error) {
    error.matches(PyExc_StopIteration) ? run.succeed(py::none()) : run.fail(exception_of(error));
    return false;
  }
}

void close_items(HandlerRun& run, py::handle items) {
  const Gil gil;
  const Serving serving(run);
  try {
    call(items.attr("close"));
  } catch (const py::error_already_set& error) {
    run.fail(exception_of(error));
  }
}

// Sends one item and suspends the stream, or ends it.
void step_stream(HandlerRun& run, const std::shared_ptr<const Served>& served, const Items& items) {
  if (take_item(run, *served, items->get())) run.send_item();
  if (run.is_settled()) {
    close_items(run, items->get());
    return run.send();
  }
  run.suspend([served, items](std::unique_ptr<Invocation> invocation, StartLock start_lock) {
    if (start_lock) start_lock.unlock();
    attach_worker();
    HandlerRun resumed(std::move(invocation), served);
    step_stream(resumed, served, items);
  });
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

// `RunQueue::Work` must be copyable.
using SharedInvocation = std::shared_ptr<std::unique_ptr<Invocation>>;

// `on_resumed` is called on the loop, once the reader has room or has left.
void suspend_on_loop(const py::object& self, std::shared_ptr<RunQueue> queue,
                     const py::object& on_resumed) {
  auto& run = self.cast<HandlerRun&>();
  const auto held = std::make_shared<PythonRef>(py::make_tuple(self, on_resumed));
  const NoGil released;
  run.suspend(
      [&run, held, queue = std::move(queue)](std::unique_ptr<Invocation> invocation, StartLock) {
        const auto shared = std::make_shared<SharedInvocation::element_type>(std::move(invocation));
        const auto resume = [&run, held, shared] {
          without_gil([&] { run.resume(std::move(*shared)); });
          call(PyTuple_GET_ITEM(held->get().ptr(), 1));
        };
        queue->push(resume, RunQueue::Wait::kNever);
      });
}

}  // namespace

Handler make_direct_handler(Served function) {
  return [served = share(std::move(function))](std::unique_ptr<Invocation> invocation,
                                               StartLock start_lock) {
    attach_worker();
    HandlerRun run(std::move(invocation), served);
    Items items;
    {
      const Gil gil;
      items = run_directly(run, *served, start_lock);
    }
    if (start_lock) start_lock.unlock();
    items ? step_stream(run, served, items) : run.send();
  };
}

Handler make_deferred_handler(Served function, std::shared_ptr<RunQueue> queue) {
  // A batch should be taken as late as it can be.
  const auto wait =
      function.rules.is_batched ? RunQueue::Wait::kUntilStarted : RunQueue::Wait::kIfFarAhead;
  return [served = share(std::move(function)), queue = std::move(queue), wait](
             std::unique_ptr<Invocation> invocation, StartLock /*start_lock*/) {
    auto start =
        [served, shared = std::make_shared<SharedInvocation::element_type>(std::move(invocation))] {
          call(served->function, DeferredRun(new HandlerRun(std::move(*shared), served)));
        };
    if (queue) return queue->push(std::move(start), wait);
    attach_worker();
    const Gil gil;
    start();
  };
}

void bind_handlers(py::module_& module) {
  // After `start` or `send_item` has returned None, or after `end_stream`, `reply` or `fail`, a run
  // must not be used again.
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
      .def("streams", &HandlerRun::streams)
      .def("end_stream",
           [](HandlerRun& run) {
             run.succeed(py::none());
             send(run);
           })
      .def("send_item",
           [](HandlerRun& run, py::handle item) -> py::object {
             run.succeed(item);
             const bool has_room = without_gil([&run] { return run.send_item(); });
             if (!run.is_settled()) return py::bool_(has_room);
             send(run);
             return py::none();
           })
      .def("suspend", &suspend_on_loop)
      .def("reply",
           [](HandlerRun& run, py::handle result) {
             run.finish(result);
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
