// The loops over an unroll that would cost as much in Python as a small policy does.

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>

#include "bindings.h"
#include "oxcart/batching/copy_plan.h"
#include "tensors.h"

namespace oxcart::python {
namespace {

// Copies each of `values` to step `t` of the column that has its key. Returns false, maybe after
// copying some, unless the keys are the same and all are plain tensors on the CPU that fit.
bool store_step_of(const py::dict& columns, py::ssize_t t, py::handle values) {
  if (!PyDict_CheckExact(values.ptr()) || py::len(values) != columns.size()) return false;
  for (const auto [key, column] : columns) {
    PyObject* const value = PyDict_GetItem(values.ptr(), key.ptr());
    if (value == nullptr) return false;
    const std::optional<Array> source = to_array_if_plain(value);
    const std::optional<Array> steps = to_array_if_plain(column);
    if (!source || !steps || !source->device.is_cpu() || !steps->device.is_cpu()) return false;
    const Array target = steps->select(0, t);
    if (source->dtype != target.dtype || source->sizes != target.sizes) return false;
    CopyPlan plan;
    plan.add(target, *source);
    plan.run();
  }
  return true;
}

template <typename T>
using Dense = py::array_t<T, py::array::c_style>;

// The return and the length of each row's episode so far, at each step. `returns` and `lengths`
// have those of the episodes under way, and are carried on to the last step.
py::tuple count_episodes(const Dense<double>& rewards, const Dense<bool>& valid,
                         const Dense<bool>& has_ended, Dense<double> returns,
                         Dense<std::int64_t> lengths) {
  const py::ssize_t steps = rewards.shape(0);
  const py::ssize_t rows = rewards.shape(1);
  Dense<float> step_returns({steps, rows});
  Dense<std::int64_t> step_lengths({steps, rows});
  const double* reward = rewards.data();
  const bool* is_valid = valid.data();
  const bool* is_end = has_ended.data();
  float* step_return = step_returns.mutable_data();
  std::int64_t* step_length = step_lengths.mutable_data();
  double* const totals = returns.mutable_data();
  std::int64_t* const counts = lengths.mutable_data();
  for (py::ssize_t i = 0, t = 0; t < steps; ++t) {
    for (py::ssize_t row = 0; row < rows; ++row, ++i) {
      const double total = is_valid[i] ? totals[row] + reward[i] : 0;
      const std::int64_t count = is_valid[i] ? counts[row] + 1 : 0;
      step_return[i] = static_cast<float>(total);
      step_length[i] = count;
      totals[row] = is_end[i] ? 0 : total;
      counts[row] = is_end[i] ? 0 : count;
    }
  }
  return py::make_tuple(step_returns, step_lengths);
}

}  // namespace

void bind_unrolls(py::module_& module) {
  module.def("store_step", &store_step_of);
  module.def("count_episodes", &count_episodes);
}

}  // namespace oxcart::python
