#include "oxcart/inspection.h"

#include <pybind11/native_enum.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "bindings.h"
#include "gil.h"
#include "oxcart/peer.h"
#include "oxcart/trace.h"

namespace oxcart::python {
namespace {

py::tuple dial_status_of(const Peer& peer, const std::string& address) {
  const rpc::DialStatus status = without_gil([&] { return dial_status(peer, address); });
  return py::make_tuple(status.step, status.error, status.endpoint, py::bytes(status.peer));
}

std::unique_ptr<Trace> start_trace(const Peer& peer, std::vector<std::string> others,
                                   std::size_t max_bytes) {
  return without_gil([&] {
    return std::make_unique<Trace>(peer, TraceOptions{std::move(others), max_bytes, check_signals});
  });
}

}  // namespace

void bind_inspection(py::module_& module) {
  using Step = rpc::DialStatus::Step;
  py::native_enum<Step>(module, "DialStep", "enum.IntEnum")
      .value("RESOLVE", Step::kResolve)
      .value("CONNECT", Step::kConnect)
      .value("GREET", Step::kGreet)
      .value("AUTHENTICATE", Step::kAuthenticate)
      .value("ADMIT", Step::kAdmit)
      .value("LINKED", Step::kLinked)
      .finalize();
  module.def("dial_status", &dial_status_of);
  py::class_<Trace>(module, "Trace").def(py::init(&start_trace)).def("finish", [](Trace& trace) {
    return py::bytes(without_gil([&] { return trace.finish(); }));
  });
}

}  // namespace oxcart::python
