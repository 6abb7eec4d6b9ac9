#pragma once

#include <pybind11/pybind11.h>

#include <optional>

#include "flatten.h"
#include "oxcart/untyped.h"

// Reads options, which the Python package has checked, into their C++ forms.

namespace oxcart::python {

namespace py = pybind11;

/// Nothing for None. A negative number counts as zero, and a vast one as forever.
std::optional<rpc::Duration> read_seconds(py::handle seconds);
/// When a wait of `timeout`, which may be None, ends.
rpc::TimePoint read_deadline(py::handle timeout);

Shape read_shape(py::handle integers);
/// Nothing for None.
std::optional<ArrayDevice> read_device(py::handle device);
Side read_side(py::handle side);
Pad read_pad(py::handle pad);
PadRules read_pads(py::handle pads);
JoinMode read_mode(py::handle mode);
ValueRules read_values(py::handle values);
void read_limits(py::handle source, PeerOptions& options);
FlattenRules rules_of(const Peer& peer);
/// `definition` is an `oxcart._calls.handlers.Definition`.
FunctionOptions read_function_options(py::handle definition);

}  // namespace oxcart::python
