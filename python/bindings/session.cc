#include <fmt/format.h>
#include <pybind11/stl.h>

#include <string>
#include <utility>
#include <vector>

#include "bindings.h"
#include "future.h"
#include "gil.h"
#include "oxcart/untyped.h"

namespace oxcart::python {
namespace {

struct PythonSession {
  const Peer& peer() const { return instance_of<Peer>(target.peer); }

  void reset(py::handle mask) const {
    const auto rows =
        mask.is_none() ? std::vector<bool>()
                       : call(package().check_mask, mask, session.rows()).cast<std::vector<bool>>();
    without_gil([&] { Untyped::reset(session, rows, check_signals); });
  }

  void close() const {
    without_gil([this] { session.close(); });
  }

  Target target;
  Session session;  // It goes first, while its peer is open.
};

py::object call_in_session(py::handle self, const CallArguments& given) {
  const auto& held = instance_of<PythonSession>(self);
  const Flattened arguments = flatten_call(held.peer(), given);
  return unflatten_result(held.peer(), without_gil([&] {
                            return Untyped::call(held.session, arguments.tree, check_signals);
                          }));
}

py::object submit_in_session(py::handle self, const CallArguments& given) {
  const auto& held = instance_of<PythonSession>(self);
  const Flattened arguments = flatten_call(held.peer(), given);
  return wrap_future(
      without_gil([&] { return Untyped::submit(held.session, arguments.tree, check_signals); }),
      held.target);
}

}  // namespace

py::object wrap_session(Session session, Target target) {
  target.to = session.peer();
  return py::cast(PythonSession{std::move(target), std::move(session)});
}

void bind_session(py::module_& module) {
  py::class_<PythonSession> session(module, "Session",
                                    "A hold on the state that a function keeps for this caller. "
                                    "Call it as you would the function.");
  def_fast<call_in_session>(session, "__call__", "__call__($self, /, *args, **kwargs)\n--\n\n");
  def_fast<submit_in_session>(
      session, "submit",
      "submit($self, /, *args, **kwargs)\n--\n\nStarts a call, and returns its Future.");
  session
      .def("reset", &PythonSession::reset, py::arg("mask") = py::none(),
           "Puts the initial state back, after the calls that were sent. `mask` has a bool for "
           "each row.")
      .def("close", &PythonSession::close,
           "Ends it after the calls that were sent. Leaving a `with` block or dropping it does so "
           "too.")
      .def_property_readonly(
          "peer", [](const PythonSession& self) { return self.target.to; },
          "The name of the peer that keeps the state.")
      .def_property_readonly(
          "rows", [](const PythonSession& self) { return self.session.rows(); },
          "How many rows of state it holds.")
      .def("__enter__", [](const py::object& self) { return self; })
      .def("__exit__", [](const PythonSession& self, const py::args&) { self.close(); })
      .def("__repr__", [](const PythonSession& self) {
        return fmt::format("<oxcart.Session of '{}' on '{}'>", std::string(self.target.function),
                           std::string(self.target.to));
      });
}

}  // namespace oxcart::python
