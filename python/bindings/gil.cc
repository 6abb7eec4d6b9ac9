#include "gil.h"

#include <pthread.h>
#include <semaphore.h>
#include <unistd.h>

#include <atomic>
#include <system_error>
#include <thread>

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

bool holds_gil() {
  const PyThreadState* const running = py::detail::get_thread_state_unchecked();
  return running != nullptr && running == PyGILState_GetThisThreadState();
}

// Releases the objects that were dropped without the GIL. It has no lock, which a fork could copy
// while it is held, and its thread starts with the first such object in each process.
class DeferredReleases {
 public:
  DeferredReleases() noexcept { sem_init(&has_objects_, 0, 0); }

  void add(py::handle object) {
    auto* const entry = new Entry{object, head_.load()};
    while (!head_.compare_exchange_weak(entry->next, entry)) {
    }
    sem_post(&has_objects_);
    if (process_.exchange(getpid()) == getpid()) return;
    try {
      std::thread([this] { run(); }).detach();
    } catch (const std::system_error&) {
      process_ = 0;  // The next object tries again.
    }
  }

 private:
  struct Entry {
    py::handle object;
    Entry* next;
  };

  [[noreturn]] void run() {
    pthread_setname_np(pthread_self(), "oxcart-release");
    for (;;) {
      if (sem_wait(&has_objects_) != 0 || head_ == nullptr) continue;
      const Gil gil;
      for (Entry* entry = head_.exchange(nullptr); entry != nullptr;) {
        sleep_if_ended([entry] { return entry->object.dec_ref().ptr(); });
        delete std::exchange(entry, entry->next);
      }
    }
  }

  std::atomic<Entry*> head_ = nullptr;
  std::atomic<pid_t> process_ = 0;
  sem_t has_objects_{};
};

DeferredReleases deferred_releases;

}  // namespace

void PythonRef::release(py::handle object) {
  if (holds_gil()) {
    object.dec_ref();
  } else if (Py_IsInitialized() != 0) {
    deferred_releases.add(object);
  }
}

Gil::Gil() : state_(ensure()) {}

NoGil::~NoGil() { restore(state_); }

py::object call_with(py::handle function, py::handle args, py::handle kwargs) {
  return checked(
      sleep_if_ended([&] { return PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()); }));
}

py::object call_fast(py::handle function, py::handle argument) {
  return checked(sleep_if_ended([&] {
    return PyObject_Vectorcall(function.ptr(), &argument.ptr(), argument ? 1 : 0, nullptr);
  }));
}

PyObject* try_function(py::handle function, py::handle argument) {
  return sleep_if_ended([&] { return PyObject_CallOneArg(function.ptr(), argument.ptr()); });
}

PyObject* try_method(py::handle method, py::handle self) {
  return sleep_if_ended([&] {
    const auto* const built_in = reinterpret_cast<const PyMethodDescrObject*>(method.ptr());
    const bool is_direct = Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type) != 0 &&
                           built_in->d_method->ml_flags == METH_NOARGS;
    return is_direct ? built_in->d_method->ml_meth(self.ptr(), nullptr)
                     : PyObject_CallOneArg(method.ptr(), self.ptr());
  });
}

bool is_main_thread() { return gettid() == getpid(); }

void check_signals() {
  if (!is_main_thread()) return;
  const Gil gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void attach_worker() { thread_local const WorkerState state; }

}  // namespace oxcart::python
