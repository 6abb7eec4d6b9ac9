#include "options.h"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "errors.h"
#include "oxcart/base/cases.h"
#include "tensors.h"
#include "values.h"

namespace oxcart::python {
namespace {

ValueMode read_value_mode(py::handle mode) {
  const auto name = mode.cast<std::string>();
  if (name == "each") return ValueMode::kEach;
  return name == "stack" ? ValueMode::kStack : ValueMode::kMatch;
}

Number read_number(py::handle number) {
  return std::visit<Number>(
      Cases{[](bool flag) { return flag; }, [](std::int64_t integer) { return integer; },
            [](double real) { return real; }, [](std::complex<double> z) { return z; },
            [](const auto&) -> Number {
              throw std::invalid_argument("the padding value must be a number of at most 64 bits");
            }},
      to_value(number).value_or(Value()));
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
  batching.pad = read_pads(source.attr("pad"));
  if (const py::object cost = source.attr("max_cost"); !cost.is_none()) {
    batching.max_cost = cost.cast<std::int64_t>();
  }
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
  if (PyErr_Occurred() != nullptr) {
    clear_error();
    if (py::hasattr(seconds, "total_seconds")) return read_seconds(seconds.attr("total_seconds")());
    throw py::type_error("timeout must be a number of seconds or None, not " +
                         type_name_of(seconds));
  }
  if (std::isnan(count)) throw std::invalid_argument("timeout must be a number, not nan");
  constexpr double kCentury = 3.2e9;
  if (count > kCentury) return rpc::Duration::max();
  return std::chrono::ceil<rpc::Duration>(std::chrono::duration<double>(std::max(count, 0.0)));
}

rpc::TimePoint read_deadline(py::handle timeout) {
  const std::optional<rpc::Duration> wait = read_seconds(timeout);
  return wait ? rpc::after(rpc::Clock::now(), *wait) : rpc::kNever;
}

Shape read_shape(py::handle integers) {
  if (PyLong_Check(integers.ptr())) return {integers.cast<std::int64_t>()};
  Shape shape;
  for (const py::handle entry : integers)
    shape.push_back(entry.is_none() ? -1 : entry.cast<std::int64_t>());
  return shape;
}

std::optional<ArrayDevice> read_device(py::handle device) {
  if (device.is_none()) return std::nullopt;
  return to_device(device);
}

Side read_side(py::handle side) {
  return side.cast<std::string>() == "left" ? Side::kLeft : Side::kRight;
}

Pad read_pad(py::handle pad) {
  const py::object dims = pad.attr("dims");
  const py::object length = pad.attr("length");
  return {.dims = py::isinstance<py::str>(dims) ? std::nullopt : std::optional(read_shape(dims)),
          .value = read_number(pad.attr("value")),
          .side = read_side(pad.attr("side")),
          .multiple_of = read_shape(pad.attr("multiple_of")),
          .length = length.is_none() ? Shape() : read_shape(length)};
}

PadRules read_pads(py::handle pads) {
  PadRules rules;
  if (pads.is_none()) return rules;
  for (const auto [path, pad] : pads.cast<py::dict>())
    rules.emplace(path.cast<std::string>(), read_pad(pad));
  return rules;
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

void read_limits(py::handle source, PeerOptions& options) {
  const auto count = [source](const char* name) { return source.attr(name).cast<std::uint64_t>(); };
  const auto time = [source](const char* name) { return read_seconds(source.attr(name)).value(); };
  options.max_depth = count("max_depth");
  options.max_leaves = count("max_leaves");
  options.limits = {.max_message_bytes = count("max_message_bytes"),
                    .max_queued_bytes = count("max_queued_bytes"),
                    .max_shared_bytes = count("max_shared_bytes"),
                    .dead_after = time("dead_after"),
                    .max_connections = count("max_connections"),
                    .max_handshakes = count("max_handshakes"),
                    .handshake_timeout = time("handshake_timeout"),
                    .max_handshake_bytes = count("max_handshake_bytes"),
                    .max_total_queued_bytes = count("max_total_queued_bytes")};
}

FlattenRules rules_of(const Peer& peer) {
  const PeerOptions& options = Untyped::options(peer);
  return {options.max_depth, options.max_leaves, options.allow_pickle};
}

FunctionOptions read_function_options(py::handle definition) {
  FunctionOptions options;
  if (const py::object batch = definition.attr("batch"); !batch.is_none()) {
    options.batch = read_batching(batch);
    options.signature = read_signature(definition.attr("signature"));
  }
  for (const py::handle device : definition.attr("devices"))
    options.devices.push_back(read_device(device).value());
  if (const py::object thread = definition.attr("loop_thread"); !thread.is_none()) {
    options.runs_on = thread.cast<pthread_t>();
  }
  const auto yields = definition.attr("yields").cast<std::string>();
  options.yields = yields == "yes"     ? Yields::kYes
                   : yields == "maybe" ? Yields::kMaybe
                                       : Yields::kNo;
  return options;
}

}  // namespace oxcart::python
