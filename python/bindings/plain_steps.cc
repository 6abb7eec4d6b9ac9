#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "bindings.h"
#include "gil.h"
#include "oxcart/env_channel.h"
#include "package.h"

namespace oxcart::python {
namespace {

// A worker's loop over the usual kind of step: one array in, one array out, no info and no end.
// In Python, the work around a cheap env's step would cost a third as much as the step.
class PlainSteps {
 public:
  // The arrays are the batch's columns.
  PlainSteps(EnvWorkerChannel& worker_channel, py::array actions, py::array observations,
             py::array rewards, py::array terminations, py::array truncations)
      : worker_channel_(worker_channel),
        actions_(std::move(actions)),
        observations_(std::move(observations)),
        rewards_(std::move(rewards)),
        terminations_(std::move(terminations)),
        truncations_(std::move(truncations)) {}

  // Answers commands until one needs Python. Returns its env, its note, and in a tuple what the
  // env's step gave, if that has run.
  py::tuple run(const py::dict& envs, const py::set& over) {
    for (;;) {
      const EnvWorkerChannel::Command command =
          without_gil([this] { return worker_channel_.next(); });
      const py::int_ index(command.env);
      if (!command.note.empty() || over.contains(index)) {
        return py::make_tuple(index, py::bytes(command.note), py::tuple());
      }
      py::object action = actions_[index];
      if (actions_.ndim() > 1) action = action.attr(copy_)();
      const py::object env = envs[index];
      const py::object outcome =
          checked(PyObject_CallMethodOneArg(env.ptr(), step_.ptr(), action.ptr()));
      if (!store(static_cast<py::ssize_t>(command.env), outcome.ptr())) {
        return py::make_tuple(index, py::bytes(), py::make_tuple(outcome));
      }
      worker_channel_.answer({});
    }
  }

 private:
  bool store(py::ssize_t env, PyObject* outcome) {
    if (!PyTuple_CheckExact(outcome) || PyTuple_GET_SIZE(outcome) != 5) return false;
    const auto item = [outcome](int i) { return PyTuple_GET_ITEM(outcome, i); };
    if (!is_exactly(item(0), package().ndarray_type) || !PyFloat_Check(item(1)) ||
        item(2) != Py_False || item(3) != Py_False || !PyDict_CheckExact(item(4)) ||
        PyDict_GET_SIZE(item(4)) != 0) {
      return false;
    }
    const auto observation = py::reinterpret_borrow<py::array>(item(0));
    if (!is_row(observation)) return false;
    std::memcpy(observations_.mutable_data(env), observation.data(), observation.nbytes());
    *static_cast<double*>(rewards_.mutable_data(env)) = PyFloat_AS_DOUBLE(item(1));
    // Workers share these cache lines, so they are written only to change them.
    for (py::array* flags : {&terminations_, &truncations_}) {
      if (auto* flag = static_cast<bool*>(flags->mutable_data(env)); *flag) *flag = false;
    }
    return true;
  }

  bool is_row(const py::array& array) const {
    return (array.flags() & py::array::c_style) != 0 &&
           array.dtype().equal(observations_.dtype()) &&
           std::equal(array.shape(), array.shape() + array.ndim(), observations_.shape() + 1,
                      observations_.shape() + observations_.ndim());
  }

  EnvWorkerChannel& worker_channel_;  // The columns keep it alive.
  const py::array actions_;
  py::array observations_;
  py::array rewards_;
  py::array terminations_;
  py::array truncations_;
  const py::object step_ = checked(PyUnicode_InternFromString("step"));
  const py::object copy_ = checked(PyUnicode_InternFromString("copy"));
};

}  // namespace

void bind_plain_steps(py::module_& module) {
  py::class_<PlainSteps>(module, "PlainSteps")
      .def(py::init<EnvWorkerChannel&, py::array, py::array, py::array, py::array, py::array>())
      .def("run", &PlainSteps::run);
}

}  // namespace oxcart::python
