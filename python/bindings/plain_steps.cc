#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include "bindings.h"
#include "gil.h"
#include "oxcart/env_channel.h"
#include "package.h"

namespace oxcart::python {
namespace {

// The value of a Python float, or of an int or bool that a double holds exactly.
std::optional<double> plain_number(PyObject* object) {
  if (PyFloat_Check(object)) return PyFloat_AS_DOUBLE(object);
  if (!PyLong_Check(object)) return std::nullopt;
  int overflow = 0;
  const long long integer = PyLong_AsLongLongAndOverflow(object, &overflow);
  constexpr long long kExact = 1LL << std::numeric_limits<double>::digits;
  if (overflow != 0 || integer > kExact || integer < -kExact) return std::nullopt;
  return static_cast<double>(integer);
}

// A worker's loop over the usual kind of step: one array in, one array out, and no end.
// In Python, the work around a cheap env's step would cost a third as much as the step.
class PlainSteps {
 public:
  using Infos = std::vector<std::pair<py::object, py::array>>;

  // The arrays are the batch's columns. `infos` has one for each key to record, and other keys are
  // dropped. Without `infos`, a step that has any key is left to Python.
  PlainSteps(EnvWorkerChannel& worker_channel, py::dict envs, py::set over, py::array actions,
             py::array observations, py::array rewards, py::array terminations,
             py::array truncations, std::optional<Infos> infos)
      : worker_channel_(worker_channel),
        envs_(std::move(envs)),
        over_(std::move(over)),
        actions_(std::move(actions)),
        observations_(std::move(observations)),
        rewards_(std::move(rewards)),
        terminations_(std::move(terminations)),
        truncations_(std::move(truncations)),
        infos_(std::move(infos)) {}

  // Answers commands until one needs Python. Returns its env, its note, and what `step` did.
  py::tuple serve() {
    for (;;) {
      const EnvWorkerChannel::Command command =
          without_gil([this] { return worker_channel_.next(); });
      const auto env = static_cast<py::ssize_t>(command.env);
      const std::optional<py::tuple> stepped = command.note.empty() ? step(env) : py::tuple();
      if (stepped) return py::make_tuple(env, py::bytes(command.note), *stepped);
      worker_channel_.answer({});
    }
  }

  // Steps the envs from `cursor[0]` to `stop`, and keeps `cursor[0]` at the one under way. Returns
  // early, with what `step` did, at one that needs Python.
  std::optional<py::tuple> run(py::array cursor, py::ssize_t stop, bool is_timed) {
    auto& current = *static_cast<std::int64_t*>(cursor.mutable_data());
    for (py::ssize_t env = current; env < stop; ++env) {
      current = env;
      if (is_timed) worker_channel_.restart_clock();
      if (auto rest = step(env)) return rest;
    }
    return std::nullopt;
  }

 private:
  // Nothing if the step is done. Otherwise a tuple of what the env gave, or () if it is to reset.
  std::optional<py::tuple> step(py::ssize_t env) {
    const py::int_ index(env);
    if (PySet_Contains(over_.ptr(), index.ptr()) != 0) return py::tuple();
    py::object action = checked(PySequence_GetItem(actions_.ptr(), env));
    if (actions_.ndim() > 1) action = action.attr(copy_)();
    const py::object stepped = envs_[index];
    const py::object outcome =
        checked(PyObject_CallMethodOneArg(stepped.ptr(), step_.ptr(), action.ptr()));
    if (store(env, outcome.ptr())) return std::nullopt;
    return py::make_tuple(outcome);
  }

  bool store(py::ssize_t env, PyObject* outcome) {
    if (!PyTuple_CheckExact(outcome) || PyTuple_GET_SIZE(outcome) != 5) return false;
    const auto item = [outcome](int i) { return PyTuple_GET_ITEM(outcome, i); };
    const std::optional<double> reward = plain_number(item(1));
    if (!is_exactly(item(0), package().ndarray_type) || !reward || !is_false(item(2)) ||
        !is_false(item(3)) || !store_info(env, item(4))) {
      return false;
    }
    const auto observation = py::reinterpret_borrow<py::array>(item(0));
    if (!is_row(observation)) return false;
    std::memcpy(observations_.mutable_data(env), observation.data(), observation.nbytes());
    *static_cast<double*>(rewards_.mutable_data(env)) = *reward;
    // Workers share these cache lines, so they are written only to change them.
    for (py::array* flags : {&terminations_, &truncations_}) {
      if (auto* flag = static_cast<bool*>(flags->mutable_data(env)); *flag) *flag = false;
    }
    return true;
  }

  bool store_info(py::ssize_t env, PyObject* info) {
    if (!PyDict_CheckExact(info)) return false;
    if (!infos_) return PyDict_GET_SIZE(info) == 0;
    for (auto& [key, column] : *infos_) {
      PyObject* const value = PyDict_GetItem(info, key.ptr());
      if (value == nullptr) continue;
      const std::optional<double> number = plain_number(value);
      if (!number) return false;
      *static_cast<double*>(column.mutable_data(env)) = *number;
    }
    return true;
  }

  bool is_false(PyObject* flag) const { return flag == Py_False || flag == numpy_false_.ptr(); }

  bool is_row(const py::array& array) const {
    return (array.flags() & py::array::c_style) != 0 &&
           array.dtype().equal(observations_.dtype()) &&
           std::equal(array.shape(), array.shape() + array.ndim(), observations_.shape() + 1,
                      observations_.shape() + observations_.ndim());
  }

  EnvWorkerChannel& worker_channel_;  // The columns keep it alive.
  const py::dict envs_;
  const py::set over_;  // The envs whose next step is a reset.
  const py::array actions_;
  py::array observations_;
  py::array rewards_;
  py::array terminations_;
  py::array truncations_;
  std::optional<Infos> infos_;
  const py::object step_ = checked(PyUnicode_InternFromString("step"));
  const py::object copy_ = checked(PyUnicode_InternFromString("copy"));
  const py::object numpy_false_ = py::module_::import("numpy").attr("False_");
};

}  // namespace

void bind_plain_steps(py::module_& module) {
  py::class_<PlainSteps>(module, "PlainSteps")
      .def(py::init<EnvWorkerChannel&, py::dict, py::set, py::array, py::array, py::array,
                    py::array, py::array, std::optional<PlainSteps::Infos>>())
      .def("serve", &PlainSteps::serve)
      .def("run", &PlainSteps::run);
}

}  // namespace oxcart::python
