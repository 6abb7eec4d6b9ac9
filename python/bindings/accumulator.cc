#include "oxcart/accumulator.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "bindings.h"
#include "flatten.h"
#include "gil.h"
#include "options.h"
#include "tensors.h"
#include "unflatten.h"

namespace oxcart::python {
namespace {

// A tensor that is dropped without the GIL is freed later, by another thread. These take the GIL
// once instead, so that their memory is free before a round allocates as much again.
void free_together(detail::GradientsByName& gradients) {
  const auto all = share(gradients);
  for (auto& [name, gradient] : gradients) {
    if (auto* dense = std::get_if<Array>(&gradient)) {
      dense->buffer = Buffer::adopt(dense->buffer.data(), dense->buffer.size(), all);
    }
  }
}

// Over an `oxcart._learning.learner.Learner`. It is used on the thread that calls `step`.
class PythonLearner final : public detail::ArrayLearner {
 public:
  PythonLearner(py::object learner, const FlattenRules& rules)
      : learner_(share(std::move(learner))), rules_(rules) {}

  Tree outline() override { return tree_from("outline"); }
  Tree state() override { return tree_from("portable_state", rules_.allow_pickle); }

  void load(const Tree& state) override {
    const Gil gil;
    call(learner_->attr("load_portable"), unflatten(state));
  }

  void apply() override {
    const Gil gil;
    call(learner_->attr("apply"));
  }

  void skip() override {
    const Gil gil;
    call(learner_->attr("skip"));
  }

  std::vector<detail::Parameter> parameter_arrays() override {
    const Gil gil;
    std::vector<detail::Parameter> parameters;
    for (const auto& [name, tensor] : py::dict(call_on_tensors("parameters"))) {
      parameters.push_back(
          {name.cast<std::string>(), to_array(tensor), tensor.attr("requires_grad").cast<bool>()});
    }
    return parameters;
  }

  detail::GradientsByName take_gradients(const std::set<std::string>& sparse) override {
    const Gil gil;
    detail::GradientsByName gradients;
    for (const auto& [name, tensor] : py::dict(call_on_tensors("take_gradients", sparse))) {
      std::optional<Leaf> gradient = to_leaf(tensor);
      gradients.emplace(name.cast<std::string>(), gradient ? *gradient : to_array(tensor));
    }
    free_together(gradients);
    return gradients;
  }

  void set_gradients(const detail::GradientsByName& gradients) override {
    const Gil gil;
    py::dict tensors;
    for (const auto& [name, gradient] : gradients) {
      const auto* dense = std::get_if<Array>(&gradient);
      tensors[py::str(name)] =
          dense != nullptr ? to_tensor(*dense) : to_tensor(std::get<Composite>(gradient));
    }
    call_on_tensors("set_gradients", tensors);
  }

  detail::ArraysByName buffer_arrays() override {
    const Gil gil;
    detail::ArraysByName buffers;
    for (const auto& [name, tensor] : py::dict(call_on_tensors("buffers"))) {
      buffers.emplace(name.cast<std::string>(), to_array(tensor));
    }
    return buffers;
  }

  void write_buffers(const detail::ArraysByName& values) override {
    const Gil gil;
    py::dict tensors;
    for (const auto& [name, value] : values) tensors[py::str(name)] = to_tensor(value);
    call_on_tensors("write_buffers", tensors);
  }

 private:
  template <typename... Args>
  py::object call_on_tensors(const char* method, const Args&... args) const {
    return call(learner_->attr("tensors").attr(method), args...);
  }

  template <typename... Args>
  Tree tree_from(const char* method, Args... args) const {
    const Gil gil;
    return flatten_to_keep(call(learner_->attr(method), args...), rules_);
  }

  const std::shared_ptr<const py::object> learner_;
  const FlattenRules rules_;
};

std::unique_ptr<Accumulator> make(const Peer& peer, const Group& group, py::object learner,
                                  std::optional<std::int64_t> batch_size, bool overlap,
                                  std::string key, std::set<std::string> sparse) {
  return std::make_unique<Accumulator>(
      group, std::make_shared<PythonLearner>(std::move(learner), rules_of(peer)),
      AccumulatorOptions{batch_size, overlap, std::move(key), std::move(sparse)});
}

bool take_step(Accumulator& self, std::int64_t samples, py::handle metrics, double loss_scale) {
  StepOptions options{.loss_scale = loss_scale};
  if (!metrics.is_none()) options.metrics = flatten_to_keep(metrics, {});
  return without_gil([&] { return self.step(samples, options, check_signals); });
}

}  // namespace

void bind_accumulator(py::module_& module) {
  const py::call_guard<NoGil> released;
  py::class_<Accumulator>(module, "Accumulator")
      .def(py::init(&make))
      .def("step", &take_step)
      .def(
          "flush", [](Accumulator& self) { return self.flush(check_signals); }, released)
      .def("restore", &Accumulator::restore, released)
      .def("version", &Accumulator::version)
      .def("samples", &Accumulator::samples)
      .def("metrics",
           [](const Accumulator& self) {
             return unflatten(without_gil([&] { return self.metrics(); }));
           })
      .def("skipped", &Accumulator::skipped);
}

}  // namespace oxcart::python
