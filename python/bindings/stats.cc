#include "stats.h"

#include <array>
#include <chrono>

namespace oxcart::python {
namespace {

namespace py = pybind11;
using py::literals::operator""_a;

double mean(double total, std::uint64_t count) {
  return count == 0 ? 0.0 : total / static_cast<double>(count);
}

py::dict to_dict(const Timing& timing) {
  using Seconds = std::chrono::duration<double>;
  return py::dict("mean"_a = mean(Seconds(timing.total).count(), timing.count),
                  "max"_a = Seconds(timing.longest).count());
}

py::dict to_dict(const FunctionStats& stats) {
  constexpr std::array kReasons{"full", "max_wait", "idle", "drain",
                                "max_cost"};  // As in `CloseReason`.
  py::dict closed_by;
  for (std::size_t i = 0; i < kReasons.size(); ++i) closed_by[kReasons[i]] = stats.closed_by.at(i);

  py::dict sizes;
  std::uint64_t batches = 0;
  double rows = 0;
  for (const auto& [size, count] : stats.batch_sizes) {
    sizes[py::int_(size)] = count;
    batches += count;
    rows += static_cast<double>(size) * static_cast<double>(count);
  }
  return py::dict(
      "calls"_a = stats.calls, "errors"_a = stats.errors, "queued"_a = stats.queued,
      "batches"_a = batches, "batch_sizes"_a = sizes, "mean_batch_size"_a = mean(rows, batches),
      "closed_by"_a = closed_by,
      "padding_share"_a = mean(static_cast<double>(stats.positions.all - stats.positions.real),
                               stats.positions.all),
      "queue_seconds"_a = to_dict(stats.queue_time), "run_seconds"_a = to_dict(stats.run_time));
}

py::dict to_dict(const rpc::LinkStats& stats) {
  return py::dict("transport"_a = stats.transport, "authenticated"_a = stats.authenticated,
                  "bytes_sent"_a = stats.traffic.bytes_sent,
                  "bytes_received"_a = stats.traffic.bytes_received,
                  "calls_in_flight"_a = stats.calls_in_flight, "resumes"_a = stats.resumes);
}

template <typename Stats>
py::dict by_name(const std::map<std::string, Stats>& all) {
  py::dict result;
  for (const auto& [name, stats] : all) result[py::str(name)] = to_dict(stats);
  return result;
}

}  // namespace

py::dict to_dict(const std::string& name, const PeerStats& stats) {
  return py::dict("name"_a = name, "bytes_sent"_a = stats.node.traffic.bytes_sent,
                  "bytes_received"_a = stats.node.traffic.bytes_received,
                  "links"_a = by_name(stats.node.links), "functions"_a = by_name(stats.functions));
}

}  // namespace oxcart::python
