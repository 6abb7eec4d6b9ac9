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
#include "oxcart/peer.h"
#include "python_peer.h"
#include "unflatten.h"

namespace oxcart::python {
namespace {

std::int64_t publish(Peer& peer, const std::string& topic, py::handle tree,
                     std::optional<std::int64_t> version) {
  const Flattened flattened = flatten(tree, rules_of(peer));
  return without_gil([&] { return peer.publish(topic, flattened.tree, version); });
}

py::object to_pair(const Peer& peer, const Published<>& value) {
  return py::make_tuple(value.version, unflatten(value.tree, arrays_of(peer)));
}

py::object latest(const Subscription& subscription, const Peer& peer) {
  const std::optional<Published<>> value = without_gil([&] { return subscription.latest(); });
  return value ? to_pair(peer, *value) : py::none();
}

py::object wait_for_version(const Subscription& subscription, const Peer& peer,
                            std::int64_t newer_than, py::handle timeout) {
  const rpc::TimePoint until = read_deadline(timeout);
  return to_pair(
      peer, without_gil([&] { return subscription.wait(newer_than, {until, check_signals}); }));
}

}  // namespace

void bind_topics(py::module_& module) {
  module.def("publish", &publish);
  py::class_<Subscription>(module, "Subscription")
      .def(py::init([](const Peer& peer, std::string publisher, std::string topic) {
        return std::make_unique<Subscription>(
            peer.subscribe(std::move(publisher), std::move(topic)));
      }))
      .def("latest", &latest)
      .def("wait", &wait_for_version)
      .def("count", &Subscription::count, py::call_guard<NoGil>())
      .def("close", &Subscription::close, py::call_guard<NoGil>());
}

}  // namespace oxcart::python
