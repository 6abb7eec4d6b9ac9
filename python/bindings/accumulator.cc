#include "oxcart/accumulator.h"

#include <ATen/core/Tensor.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "bindings.h"
#include "flatten.h"
#include "gil.h"
#include "options.h"
#include "tensors.h"
#include "unflatten.h"

namespace oxcart::python {
namespace {

// Over an `oxcart._accumulator._Learner`. It is used on the thread that calls `step`.
class PythonLearner final : public Learner {
 public:
  PythonLearner(py::object learner, const FlattenRules& rules)
      : learner_(share(std::move(learner))), rules_(rules) {}

  NamedParameters parameters() override {
    const Gil gil;
    NamedParameters parameters;
    for (const auto& [name, parameter] : py::dict(call(learner_->attr("parameters")))) {
      parameters.emplace_back(name.cast<std::string>(), unpack(parameter));
    }
    return parameters;
  }

  Tree outline() override { return tree_from("outline"); }
  Tree state() override { return tree_from("portable_state"); }

  void load(const Tree& state) override {
    const Gil gil;
    call(learner_->attr("load"), unflatten(state));
  }

  void apply() override {
    const Gil gil;
    call(learner_->attr("apply"));
  }

 private:
  Tree tree_from(const char* method) const {
    const Gil gil;
    return flatten_to_keep(call(learner_->attr(method)), rules_);
  }

  const std::shared_ptr<const py::object> learner_;
  const FlattenRules rules_;
};

std::unique_ptr<Accumulator> make(const Peer& peer, const Group& group, py::object learner,
                                  std::optional<std::int64_t> batch_size, bool overlap,
                                  std::string key) {
  return std::make_unique<Accumulator>(
      group, std::make_shared<PythonLearner>(std::move(learner), rules_of(peer)),
      AccumulatorOptions{batch_size, overlap, std::move(key)});
}

}  // namespace

void bind_accumulator(py::module_& module) {
  const py::call_guard<NoGil> released;
  py::class_<Accumulator>(module, "Accumulator")
      .def(py::init(&make))
      .def(
          "step",
          [](Accumulator& self, std::int64_t samples) { return self.step(samples, check_signals); },
          released)
      .def(
          "flush", [](Accumulator& self) { return self.flush(check_signals); }, released)
      .def("restore", &Accumulator::restore, released)
      .def("version", &Accumulator::version)
      .def("samples", &Accumulator::samples);
}

}  // namespace oxcart::python
