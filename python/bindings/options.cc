#include "options.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "values.h"

namespace oxcart::python {
namespace {

ValueMode read_value_mode(py::handle mode) {
  const auto name = mode.cast<std::string>();
  if (name == "each") return ValueMode::kEach;
  return name == "stack" ? ValueMode::kStack : ValueMode::kMatch;
}

Batching read_batching(py::handle source) {
  Batching batching;
  batching.max_size = source.attr("max_size").cast<std::int64_t>();
  batching.max_wait = read_seconds(source.attr("max_wait"));
  batching.mode = read_mode(source.attr("mode"));
  batching.values = read_values(source.attr("values"));
  if (const py::object sizes = source.attr("sizes"); !sizes.is_none()) {
    for (const py::handle size : sizes) batching.sizes.push_back(size.cast<std::int64_t>());
  }
  batching.isolate_errors = source.attr("isolate_errors").cast<bool>();
  return batching;
}

// `source` is an `inspect.Signature`.
Signature read_signature(py::handle source) {
  Signature signature{.parameters = {}, .rest = {}, .takes_other_keywords = false};
  for (const py::handle parameter : source.attr("parameters").attr("values")()) {
    auto name = parameter.attr("name").cast<std::string>();
    const auto kind = parameter.attr("kind").attr("name").cast<std::string>();
    if (kind == "VAR_POSITIONAL") {
      signature.rest = std::move(name);
    } else if (kind == "VAR_KEYWORD") {
      signature.takes_other_keywords = true;
    } else {
      const py::object fallback = parameter.attr("default");
      const bool by_keyword = kind != "POSITIONAL_ONLY";
      signature.parameters.push_back({.name = std::move(name),
                                      .by_position = kind != "KEYWORD_ONLY",
                                      .by_keyword = by_keyword,
                                      .required = fallback.is(parameter.attr("empty")),
                                      .fallback = by_keyword ? to_value(fallback) : std::nullopt});
    }
  }
  return signature;
}

}  // namespace

std::optional<rpc::Duration> read_seconds(py::handle seconds) {
  if (seconds.is_none()) return std::nullopt;
  const double count = PyFloat_AsDouble(seconds.ptr());
  if (PyErr_Occurred() != nullptr) throw py::error_already_set();
  if (std::isnan(count)) throw std::invalid_argument("timeout must be a number, not nan");
  constexpr double kCentury = 3.2e9;
  if (count > kCentury) return rpc::Duration::max();
  return std::chrono::ceil<rpc::Duration>(std::chrono::duration<double>(std::max(count, 0.0)));
}

rpc::TimePoint read_deadline(py::handle timeout) {
  const std::optional<rpc::Duration> wait = read_seconds(timeout);
  return wait ? rpc::after(rpc::Clock::now(), *wait) : rpc::kNever;
}

JoinMode read_mode(py::handle mode) {
  return mode.cast<std::string>() == "cat" ? JoinMode::kCat : JoinMode::kStack;
}

ValueRules read_values(py::handle values) {
  if (py::isinstance<py::str>(values)) return {read_value_mode(values), {}};
  ValueRules rules;
  for (const auto [path, mode] : values.cast<py::dict>()) {
    rules.by_path.emplace(path.cast<std::string>(), read_value_mode(mode));
  }
  return rules;
}

void read_limits(py::handle limits, PeerOptions& options) {
  options.max_depth = limits.attr("max_depth").cast<std::size_t>();
  options.node.limits.max_message_bytes = limits.attr("max_message_bytes").cast<std::uint64_t>();
  options.node.limits.max_queued_bytes = limits.attr("max_queued_bytes").cast<std::uint64_t>();
  options.node.limits.max_shared_bytes = limits.attr("max_shared_bytes").cast<std::uint64_t>();
}

FunctionOptions read_function_options(py::handle definition) {
  FunctionOptions options;
  if (const py::object batch = definition.attr("batch"); !batch.is_none()) {
    options.batch = read_batching(batch);
    options.signature = read_signature(definition.attr("signature"));
  }
  if (const py::object thread = definition.attr("loop_thread"); !thread.is_none()) {
    options.runs_on = thread.cast<pthread_t>();
  }
  return options;
}

}  // namespace oxcart::python
