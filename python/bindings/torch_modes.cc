#include <ATen/ThreadLocalState.h>
#include <pybind11/pybind11.h>

#include "bindings.h"
#include "gil.h"

namespace oxcart::python {
namespace {

// Torch keeps gradient mode, inference mode and autocast per thread. The tasks of an event loop
// share one, so each keeps its own here between its steps.
class TorchModes {
 public:
  py::object run(py::handle step, py::handle argument) {
    const at::ThreadLocalStateGuard guard(state_);
    py::object result = call(step, argument);
    state_ = at::ThreadLocalState();
    return result;
  }

 private:
  at::ThreadLocalState state_;
};

}  // namespace

void bind_torch_modes(py::module_& module) {
  py::class_<TorchModes>(module, "TorchModes").def(py::init()).def("run", &TorchModes::run);
}

}  // namespace oxcart::python
