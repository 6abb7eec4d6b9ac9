#include "oxcart/replay.h"

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <memory>
#include <optional>
#include <string>

#include "bindings.h"
#include "fast_methods.h"
#include "flatten.h"
#include "gil.h"
#include "options.h"
#include "oxcart/inspection.h"
#include "unflatten.h"

// The package gives the fast methods all their arguments, by position.

namespace oxcart::python {
namespace {

std::unique_ptr<Replay> make_replay(std::int64_t capacity, std::optional<std::int64_t> window,
                                    double alpha, std::int64_t min_size,
                                    std::optional<double> samples_per_insert,
                                    std::optional<std::uint64_t> seed, py::handle device) {
  return std::make_unique<Replay>(ReplayOptions{capacity, window, alpha, min_size,
                                                samples_per_insert, seed, to_device(device)});
}

Replay load_replay(const std::string& path, py::handle device) {
  const ArrayDevice target = to_device(device);
  return without_gil([&] { return Replay::load(path, target, check_signals); });
}

py::object add_rows(py::handle self, const CallArguments& arguments) {
  auto& replay = instance_of<Replay>(self);
  const Flattened rows = flatten(arguments.positional[0], {});
  const Flattened priority = flatten(arguments.positional[1], {});
  const Deadline deadline(read_deadline(arguments.positional[2]), check_signals);
  without_gil([&] { replay.add(rows.tree, priority.tree, deadline); });
  return py::none();
}

py::object draw_sample(py::handle self, const CallArguments& arguments) {
  auto& replay = instance_of<Replay>(self);
  const auto n = py::handle(arguments.positional[0]).cast<std::int64_t>();
  const auto beta = py::handle(arguments.positional[1]).cast<double>();
  const Deadline deadline(read_deadline(arguments.positional[2]), check_signals);
  const Sample<> sample = without_gil([&] { return replay.sample(n, beta, deadline); });
  return py::make_tuple(unflatten(sample.data), from_array(sample.ids), from_array(sample.weights));
}

py::object update_priorities(py::handle self, const CallArguments& arguments) {
  auto& replay = instance_of<Replay>(self);
  const Flattened ids = flatten(arguments.positional[0], {});
  const Flattened priorities = flatten(arguments.positional[1], {});
  return py::int_(without_gil([&] { return replay.update(ids.tree, priorities.tree); }));
}

}  // namespace

void bind_replay(py::module_& module) {
  const py::call_guard<NoGil> released;
  py::class_<Replay> replay(module, "Replay");
  def_fast<add_rows>(replay, "add", "add($self, tree, priority, timeout, /)\n--\n\n");
  def_fast<draw_sample>(replay, "sample", "sample($self, n, beta, timeout, /)\n--\n\n");
  def_fast<update_priorities>(replay, "update", "update($self, ids, priorities, /)\n--\n\n");
  replay.def(py::init(&make_replay))
      .def_static("load", &load_replay)
      .def(
          "save",
          [](const Replay& self, const std::string& path) { self.save(path, check_signals); },
          released)
      .def("size", &Replay::size)
      .def("stats", [](const Replay& self) { return unflatten(stats_tree(self.stats())); })
      .def(
          "expose",
          [](const Replay& self, Peer& peer, const std::string& prefix) {
            peer.expose(self, prefix);
          },
          released);
}

}  // namespace oxcart::python
