#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <chrono>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <tuple>
#include <vector>

#include "bindings.h"
#include "gil.h"
#include "oxcart/env_channel.h"

namespace oxcart::python {
namespace {

using Envs = std::vector<std::size_t>;

// Each end is itself the buffer, so that views of the batch keep it mapped.
template <typename End>
py::buffer_info batch_of(End& end) {
  const std::span<char> batch = end.batch();
  return {batch.data(), std::ssize(batch)};
}

bool wait_for_envs(EnvChannel& channel, std::size_t count, double seconds) {
  const auto length = std::chrono::round<rpc::Duration>(std::chrono::duration<double>(seconds));
  return without_gil([&] { return channel.wait(count, rpc::after(rpc::Clock::now(), length)); });
}

// Most steps have no note, and then cost no object.
py::dict take_results(EnvChannel& channel, const Envs& envs) {
  py::dict notes;
  for (const std::size_t env : envs) {
    if (const std::string note = channel.take(env); !note.empty()) {
      notes[py::int_(env)] = py::bytes(note);
    }
  }
  return notes;
}

std::optional<std::tuple<std::size_t, bool, double>> stall(const EnvChannel& channel,
                                                           std::size_t worker) {
  const auto found = channel.stall(worker);
  if (!found) return std::nullopt;
  return std::tuple(found->env, found->started, rpc::in_seconds(found->length));
}

py::tuple next(EnvWorkerChannel& worker_channel) {
  const EnvWorkerChannel::Command command = without_gil([&] { return worker_channel.next(); });
  return py::make_tuple(command.env, py::bytes(command.note));
}

}  // namespace

void bind_envs(py::module_& module) {
  py::class_<EnvChannel>(module, "EnvChannel", py::buffer_protocol())
      .def_buffer(&batch_of<EnvChannel>)
      .def(py::init<std::size_t, std::size_t, bool>())
      .def("fileno", &EnvChannel::fd)
      .def("envs_of", &EnvChannel::envs_of)
      .def("make_batch", &EnvChannel::make_batch)
      .def("send", [](EnvChannel& channel, const Envs& envs,
                      const std::vector<std::string_view>& notes) { channel.send(envs, notes); })
      .def("wait", &wait_for_envs)
      .def("take", &take_results)
      .def("busy", &EnvChannel::busy)
      .def("answered", &EnvChannel::answered)
      .def("failed", &EnvChannel::failed)
      .def("stall", &stall)
      .def("reset_worker", &EnvChannel::reset_worker);

  py::class_<EnvWorkerChannel>(module, "EnvWorkerChannel", py::buffer_protocol())
      .def_buffer(&batch_of<EnvWorkerChannel>)
      .def(py::init<int, std::size_t>())
      .def("next", &next)
      .def("answer", &EnvWorkerChannel::answer)
      .def("fail", &EnvWorkerChannel::fail)
      .def("stop_clock", &EnvWorkerChannel::stop_clock)
      .def("restart_clock", &EnvWorkerChannel::restart_clock);
}

}  // namespace oxcart::python
