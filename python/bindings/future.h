#pragma once

#include <pybind11/pybind11.h>

#include "fast_methods.h"
#include "flatten.h"
#include "oxcart/detail/tree_future.h"
#include "oxcart/peer.h"

// The caller's end of calls, in each of its forms.

namespace oxcart::python {

namespace py = pybind11;

/// Who calls what.
struct Target {
  py::object peer;  ///< The caller, which is kept open.
  py::str to;
  py::str function;
};

Flattened flatten_call(const Peer& peer, const CallArguments& arguments);
/// A result or an item, as Python's objects. Its errors say that the handler has run.
py::object unflatten_result(const Peer& peer, const Tree& result);

/// An `oxcart.Future`.
py::object wrap_future(TreeFuture future, Target target);
/// An `oxcart.Stream`.
py::object wrap_stream(TreeStream stream, Target target);
/// An `oxcart.Session`.
py::object wrap_session(Session session, Target target);

}  // namespace oxcart::python
