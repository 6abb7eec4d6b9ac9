#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <utility>

// A thread that asks for the GIL while the interpreter shuts down is ended by Python, which would
// unwind through destructors that need the GIL. With these helpers it sleeps for good instead.

namespace oxcart::python {

namespace py = pybind11;

/// Holds the GIL, on any thread.
class Gil {
 public:
  Gil();
  Gil(const Gil&) = delete;
  Gil& operator=(const Gil&) = delete;
  ~Gil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

/// Gives up the GIL.
class NoGil {
 public:
  NoGil() : state_(PyEval_SaveThread()) {}
  NoGil(const NoGil&) = delete;
  NoGil& operator=(const NoGil&) = delete;
  ~NoGil();

 private:
  PyThreadState* state_;
};

template <typename Work>
auto without_gil(const Work& work) {
  const NoGil released;
  return work();
}

/// Shares something that holds Python objects, so that any thread may release it.
template <typename T>
std::shared_ptr<const T> share(T value) {
  return {new T(std::move(value)), [](const T* held) {
            if (Py_IsInitialized() == 0) return;
            const Gil gil;
            delete held;
          }};
}

/// A reference that any thread may drop, and that never waits for the GIL to do so. Where the GIL
/// is not held, a background thread releases the object soon after.
class PythonRef {
 public:
  explicit PythonRef(py::object object) : object_(object.release()) {}
  PythonRef(PythonRef&& other) noexcept : object_(std::exchange(other.object_, {})) {}
  PythonRef& operator=(PythonRef&&) = delete;
  ~PythonRef() {
    if (object_) release(object_);
  }

  py::handle get() const { return object_; }

 private:
  static void release(py::handle object);

  py::handle object_;
};

/// `function(*args, **kwargs)`. `kwargs` may be null.
py::object call_with(py::handle function, py::handle args, py::handle kwargs);

template <typename... Args>
py::object call(py::handle function, Args&&... args) {
  return call_with(function, py::make_tuple(std::forward<Args>(args)...), {});
}

/// Like `call` with one argument or none, for the path of every call: it builds no tuple.
py::object call_fast(py::handle function, py::handle argument = {});

/// `function(argument)`, or null with the error set.
PyObject* try_function(py::handle function, py::handle argument);

/// `method(self)`, or null with the error set. `self` must be of the method's class: one that is
/// written in C is called with none of CPython's checks, which cost a fifth as much as torch's do.
PyObject* try_method(py::handle method, py::handle self);

/// Whether this is the one thread on which Python runs signal handlers.
bool is_main_thread();

/// An `rpc::Interrupt` that runs Python's signal handlers, and throws what they raise.
void check_signals();

/// Gives a worker a Python thread state for its whole life, so that `threading.local` works in
/// handlers and no call pays for making one.
void attach_worker();

}  // namespace oxcart::python
