#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "bindings.h"
#include "gil.h"
#include "oxcart/untyped.h"

// See `rpc::Node::supervise`.

namespace oxcart::python {

void bind_supervision(py::module_& module) {
  using Name = const std::string&;
  const py::call_guard<NoGil> released;
  module.def(
      "supervise",
      [](const Peer& peer, Name group, const std::vector<std::string>& replicas, bool resends) {
        Untyped::node(peer).supervise(group, replicas, resends);
      },
      released);
  module.def(
      "report_start",
      [](const Peer& peer, Name replica, const std::string& address) {
        Untyped::node(peer).report_start(replica, address);
      },
      released);
  module.def(
      "report_exit",
      [](const Peer& peer, Name replica, const std::string& cause) {
        return Untyped::node(peer).report_exit(replica, cause);
      },
      released);
  module.def(
      "report_end",
      [](const Peer& peer, Name name, const std::string& reason, bool is_lost) {
        using enum rpc::ErrorKind;
        Untyped::node(peer).report_end(name, {is_lost ? kPeerLost : kOther, reason});
      },
      released);
}

}  // namespace oxcart::python
