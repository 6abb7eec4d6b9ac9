#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <optional>
#include <tuple>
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

std::optional<bool> plain_flag(PyObject* flag, py::handle numpy_bool) {
  if (!PyBool_Check(flag) && !is_exactly(flag, numpy_bool)) return std::nullopt;
  return PyObject_IsTrue(flag) != 0;
}

// A worker's loop over the usual kind of env, with one array in and one array out. In Python, the
// work around a cheap env's step would cost a third as much as the step.
class PlainSteps {
 public:
  // What an env gave, where Python must record it: ("step" or "reset", the outcome).
  using Unrecorded = std::optional<std::pair<const char*, py::object>>;

  // `batch` is a `Batch` that has all steps on dim 0. `over` holds the envs whose next step is a
  // reset. Unless it `drops_infos` that the batch has no column for, any info is left to Python.
  PlainSteps(EnvWorkerChannel& worker_channel, py::handle batch, py::dict envs, py::set over,
             bool resets_next_step, bool drops_infos)
      : worker_channel_(worker_channel),
        envs_(std::move(envs)),
        over_(std::move(over)),
        resets_next_step_(resets_next_step),
        drops_infos_(drops_infos),
        actions_(batch.attr("actions").attr("only_column")()),
        observations_(batch.attr("observations").attr("only_column")()),
        rewards_(batch.attr("rewards")),
        terminations_(batch.attr("terminations")),
        truncations_(batch.attr("truncations")),
        valid_(batch.attr("valid")),
        first_(batch.attr("first")) {
    for (const auto [key, column] : py::dict(batch.attr("infos"))) {
      infos_.emplace_back(py::reinterpret_borrow<py::object>(key), column.cast<py::array>());
    }
  }

  // Answers commands at step 0 until one needs Python: it has a note, or is unrecorded.
  std::tuple<py::ssize_t, py::bytes, Unrecorded> serve() {
    seek(0);
    for (;;) {
      const EnvWorkerChannel::Command command =
          without_gil([this] { return worker_channel_.next(); });
      const auto env = static_cast<py::ssize_t>(command.env);
      if (!command.note.empty()) return {env, py::bytes(command.note), std::nullopt};
      if (Unrecorded rest = advance(env)) return {env, py::bytes(), std::move(rest)};
      worker_channel_.answer({});
    }
  }

  // Takes the step `at` of the envs from `cursor[0]` to `stop`, and keeps `cursor[0]` at the one
  // under way. Returns early at one that is unrecorded.
  Unrecorded run(py::ssize_t at, py::array cursor, py::ssize_t stop, bool is_timed) {
    seek(at);
    auto& current = *static_cast<std::int64_t*>(cursor.mutable_data());
    for (py::ssize_t env = current; env < stop; ++env) {
      current = env;
      if (is_timed) worker_channel_.restart_clock();
      if (Unrecorded rest = advance(env)) return rest;
    }
    return std::nullopt;
  }

 private:
  void seek(py::ssize_t at) {
    step_actions_ = checked(PySequence_GetItem(actions_.ptr(), at));
    at_ = at;
  }

  Unrecorded advance(py::ssize_t env) {
    const py::int_ index(env);
    const py::object target = envs_[index];
    const bool is_reset = PySet_Contains(over_.ptr(), index.ptr()) != 0;
    set_flag(first_, env, is_reset);
    set_flag(valid_, env, !is_reset);
    for (auto& [key, column] : infos_) set_number(column, env, NAN);
    if (is_reset) {
      py::object outcome = checked(
          PyObject_Call(target.attr(reset_).ptr(), no_arguments_.ptr(), reset_options_.ptr()));
      PySet_Discard(over_.ptr(), index.ptr());
      if (store_reset(env, outcome.ptr())) return std::nullopt;
      return {{"reset", std::move(outcome)}};
    }
    py::object action = checked(PySequence_GetItem(step_actions_.ptr(), env));
    if (actions_.ndim() > 2) action = action.attr(copy_)();
    py::object outcome =
        checked(PyObject_CallMethodOneArg(target.ptr(), step_.ptr(), action.ptr()));
    if (store_step(env, outcome.ptr())) return std::nullopt;
    return {{"step", std::move(outcome)}};
  }

  bool store_reset(py::ssize_t env, PyObject* outcome) {
    return PyTuple_CheckExact(outcome) && PyTuple_GET_SIZE(outcome) == 2 &&
           store(env, PyTuple_GET_ITEM(outcome, 0), 0, false, false, PyTuple_GET_ITEM(outcome, 1));
  }

  bool store_step(py::ssize_t env, PyObject* outcome) {
    if (!PyTuple_CheckExact(outcome) || PyTuple_GET_SIZE(outcome) != 5) return false;
    const auto item = [outcome](int i) { return PyTuple_GET_ITEM(outcome, i); };
    const std::optional<double> reward = plain_number(item(1));
    const std::optional<bool> terminated = plain_flag(item(2), numpy_bool_);
    const std::optional<bool> truncated = plain_flag(item(3), numpy_bool_);
    if (!reward || !terminated || !truncated) return false;
    const bool has_ended = *terminated || *truncated;
    if (has_ended && !resets_next_step_) return false;
    if (!store(env, item(0), *reward, *terminated, *truncated, item(4))) return false;
    if (has_ended) over_.add(env);
    return true;
  }

  bool store(py::ssize_t env, py::handle observation, double reward, bool terminated,
             bool truncated, PyObject* info) {
    if (!is_exactly(observation, package().ndarray_type)) return false;
    const auto array = py::reinterpret_borrow<py::array>(observation);
    if (!is_row(array) || !store_info(env, info)) return false;
    std::memcpy(cell(observations_, env), array.data(), array.nbytes());
    set_number(rewards_, env, reward);
    set_flag(terminations_, env, terminated);
    set_flag(truncations_, env, truncated);
    return true;
  }

  bool store_info(py::ssize_t env, PyObject* info) {
    if (!PyDict_CheckExact(info)) return false;
    if (!drops_infos_) return PyDict_GET_SIZE(info) == 0;
    for (auto& [key, column] : infos_) {
      PyObject* const value = PyDict_GetItem(info, key.ptr());
      if (value == nullptr) continue;
      const std::optional<double> number = plain_number(value);
      if (!number) return false;
      set_number(column, env, *number);
    }
    return true;
  }

  bool is_row(const py::array& array) const {
    return (array.flags() & py::array::c_style) != 0 &&
           array.dtype().equal(observations_.dtype()) &&
           std::equal(array.shape(), array.shape() + array.ndim(), observations_.shape() + 2,
                      observations_.shape() + observations_.ndim());
  }

  void* cell(py::array& column, py::ssize_t env) const { return column.mutable_data(at_, env); }

  void set_number(py::array& column, py::ssize_t env, double number) const {
    *static_cast<double*>(cell(column, env)) = number;
  }

  // Workers share these cache lines, so they are written only to change them.
  void set_flag(py::array& column, py::ssize_t env, bool value) const {
    if (auto& flag = *static_cast<bool*>(cell(column, env)); flag != value) flag = value;
  }

  EnvWorkerChannel& worker_channel_;  // The columns keep it alive.
  const py::dict envs_;
  py::set over_;
  const bool resets_next_step_;
  const bool drops_infos_;
  const py::array actions_;
  py::array observations_;
  py::array rewards_;
  py::array terminations_;
  py::array truncations_;
  py::array valid_;
  py::array first_;
  std::vector<std::pair<py::object, py::array>> infos_;
  py::ssize_t at_ = 0;
  py::object step_actions_;
  const py::object step_ = checked(PyUnicode_InternFromString("step"));
  const py::object reset_ = checked(PyUnicode_InternFromString("reset"));
  const py::object copy_ = checked(PyUnicode_InternFromString("copy"));
  const py::tuple no_arguments_;
  const py::dict reset_options_{py::arg("seed") = py::none(), py::arg("options") = py::none()};
  const py::object numpy_bool_ = py::module_::import("numpy").attr("bool_");
};

}  // namespace

void bind_plain_steps(py::module_& module) {
  py::class_<PlainSteps>(module, "PlainSteps")
      .def(py::init<EnvWorkerChannel&, py::handle, py::dict, py::set, bool, bool>())
      .def("serve", &PlainSteps::serve)
      .def("run", &PlainSteps::run);
}

}  // namespace oxcart::python
