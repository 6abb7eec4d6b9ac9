#include "oxcart/accumulator.h"

#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "bindings.h"
#include "flatten.h"
#include "gil.h"
#include "options.h"
#include "torch_scaffold.h"
#include "unflatten.h"

namespace oxcart::python {
namespace {

// Over an `oxcart._learning.learner.Learner`. It is used on the thread that calls `step`.
class PythonLearner final : public Learner {
 public:
  PythonLearner(py::object learner, const FlattenRules& rules)
      : learner_(share(std::move(learner))), rules_(rules) {}

  NamedParameters parameters() override { return tensors_from("parameters"); }
  NamedParameters buffers() override { return tensors_from("buffers"); }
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

 private:
  NamedParameters tensors_from(const char* method) const {
    const Gil gil;
    NamedParameters tensors;
    for (const auto& [name, tensor] : py::dict(call(learner_->attr(method)))) {
      tensors.emplace_back(name.cast<std::string>(), unpack(tensor));
    }
    return tensors;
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
