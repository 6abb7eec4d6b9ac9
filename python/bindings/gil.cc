#include "gil.h"

#include <unistd.h>

#include "package.h"

namespace oxcart::python {
namespace {

// Not inlined: inside a destructor, which must not throw, the compiler may drop the guard.
template <typename Step>
[[gnu::noinline]] auto sleep_if_ended(const Step& step) {
  struct Guard {
    ~Guard() {
      while (!returned) pause();
    }
    bool returned = false;
  } guard;
  const auto result = step();
  guard.returned = true;
  return result;
}

void restore(PyThreadState* state) {
  sleep_if_ended([state] {
    PyEval_RestoreThread(state);
    return state;
  });
}

PyGILState_STATE ensure() {
  // With the interpreter gone, making a thread state would crash.
  while (Py_IsInitialized() == 0 && PyGILState_GetThisThreadState() == nullptr) pause();
  return sleep_if_ended(PyGILState_Ensure);
}

class WorkerState {
 public:
  WorkerState() {
    if (PyGILState_GetThisThreadState() != nullptr) return;  // It is one of Python's own.
    const Gil gil;
    PyGILState_Ensure();  // A second count, which outlasts `gil`.
    state_ = PyThreadState_Get();
    try {
      call(package().enlist_thread);
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable("starting a worker");
    }
  }
  WorkerState(const WorkerState&) = delete;
  WorkerState& operator=(const WorkerState&) = delete;

  ~WorkerState() {
    if (state_ == nullptr || Py_IsInitialized() == 0) return;
    restore(state_);
    PyGILState_Release(PyGILState_UNLOCKED);
  }

 private:
  PyThreadState* state_ = nullptr;
};

}  // namespace

Gil::Gil() : state_(ensure()) {}

NoGil::~NoGil() { restore(state_); }

py::object call_with(py::handle function, py::handle args, py::handle kwargs) {
  return checked(
      sleep_if_ended([&] { return PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()); }));
}

void check_signals() {
  if (gettid() != getpid()) return;  // Python runs the handlers on its main thread only.
  const Gil gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void attach_worker() { thread_local const WorkerState state; }

}  // namespace oxcart::python
