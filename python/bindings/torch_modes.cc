#include "oxcart/torch_modes.h"

#include <pybind11/pybind11.h>
#include "oxcart/base/scope_exit.h"

#include "bindings.h"
#include "gil.h"

namespace oxcart::python {
namespace {

void forget_casts() { without_gil(forget_autocast_casts); }

py::object run_in_modes(TorchModes& modes, py::handle step, py::handle argument) {
  modes.swap_with_thread(forget_casts);
  const ScopeExit restore([&modes] { modes.swap_with_thread(forget_casts); });
  return call(step, argument);
}

}  // namespace

void bind_torch_modes(py::module_& module) {
  py::class_<TorchModes>(module, "TorchModes").def(py::init()).def("run", &run_in_modes);
}

}  // namespace oxcart::python
