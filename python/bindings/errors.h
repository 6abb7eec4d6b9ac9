#pragma once

#include <pybind11/pybind11.h>

#include <string>

#include "oxcart/rpc/error.h"
#include "oxcart/tree/detail/value.h"

namespace oxcart::python {

namespace py = pybind11;

/// The exception object that stands for `error`.
py::object to_exception(const rpc::Error& error);
/// The type, message and traceback of an exception object.
Failure to_failure(py::handle exception);
rpc::Error to_error(py::handle exception);
/// With its traceback.
py::object exception_of(const py::error_already_set& error);

/// The message of the exception that is being handled, be it Python's or ours. Rethrows
/// one that is no error, such as KeyboardInterrupt.
std::string current_message();

/// Clears Python's current exception, but throws one that is no error.
void clear_error();

/// `function(argument)`, for a caller that would discard an exception. If one comes that may be a
/// signal handler's or another thread's, this returns `fallback`, and the thread's next Python code
/// raises it.
py::object call_deferring_exceptions(py::handle function, py::object fallback, py::handle argument);

void register_error_translator();

}  // namespace oxcart::python
