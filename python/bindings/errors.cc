#include "errors.h"

#include <stdexcept>
#include <string_view>
#include <system_error>
#include <utility>

#include "gil.h"
#include "oxcart/tree/errors.h"
#include "package.h"

namespace oxcart::python {
namespace {

// A message may quote any bytes, and must get through all the same.
py::object to_message(std::string_view text) {
  return checked(PyCodec_Decode(py::bytes(text).ptr(), "utf-8", "backslashreplace"));
}

std::string from_message(py::handle text) {
  return py::bytes(checked(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "backslashreplace")));
}

// Of a class in `oxcart._errors`.
const char* class_name(rpc::ErrorKind kind) {
  switch (kind) {
    case rpc::ErrorKind::kRemote:
      return "RemoteError";
    case rpc::ErrorKind::kTimeout:
      return "Timeout";
    case rpc::ErrorKind::kPeerLost:
      return "PeerLost";
    case rpc::ErrorKind::kNoSuchFunction:
      return "NoSuchFunction";
    case rpc::ErrorKind::kOverloaded:
      return "Overloaded";
    case rpc::ErrorKind::kCancelled:
      return "Cancelled";
    case rpc::ErrorKind::kEncode:
      return "EncodeError";
    case rpc::ErrorKind::kBatch:
      return "BatchError";
    case rpc::ErrorKind::kAuth:
      return "AuthError";
    case rpc::ErrorKind::kGroupChanged:
      return "GroupChanged";
    case rpc::ErrorKind::kSessionLost:
      return "SessionLost";
    default:
      return "Error";
  }
}

void raise(const py::object& exception) {
  py::set_error(py::type::handle_of(exception), exception);
}

// Rethrows what is pybind11's to translate.
py::object translate(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const rpc::Error& error) {
    return to_exception(error);
  } catch (const EncodeError& error) {
    return to_exception({rpc::ErrorKind::kEncode, error.what()});
  } catch (const BatchError& error) {
    return to_exception({rpc::ErrorKind::kBatch, error.what()});
  } catch (const std::invalid_argument& error) {
    return call(PyExc_ValueError, to_message(error.what()));
  } catch (const std::system_error& error) {
    return call(PyExc_OSError, error.code().value(), to_message(error.what()));
  }
}

// Returns whether Python had room for one more pending call.
bool add_pending_raise(const py::object& exception) {
  const auto raise_held = [](void* held) {
    raise(py::reinterpret_steal<py::object>(static_cast<PyObject*>(held)));
    return -1;
  };
  if (Py_AddPendingCall(raise_held, exception.ptr()) != 0) return false;
  exception.inc_ref();
  return true;
}

}  // namespace

py::object to_exception(const rpc::Error& error) {
  return call(package().make_error, class_name(error.kind()), to_message(error.what()),
              error.may_have_run(), to_message(error.type_name()), to_message(error.traceback()));
}

Failure to_failure(py::handle exception) {
  const py::tuple parts = call(package().describe_error, exception);
  return {from_message(parts[0]), from_message(parts[1]), from_message(parts[2])};
}

rpc::Error to_error(py::handle exception) {
  Failure failure = to_failure(exception);
  return rpc::Error::remote(std::move(failure.type_name), failure.message,
                            std::move(failure.traceback));
}

py::object exception_of(const py::error_already_set& error) {
  if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  return error.value();
}

std::string current_message() {
  try {
    throw;
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    const Failure failure = to_failure(error.value());
    return failure.type_name == "EncodeError" ? failure.message
                                              : failure.type_name + ": " + failure.message;
  } catch (const std::exception& error) {
    return error.what();
  }
}

void clear_error() {
  if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) == 0) {
    throw py::error_already_set();
  }
  PyErr_Clear();
}

py::object call_deferring_exceptions(py::handle function, py::object fallback,
                                     py::handle argument) {
  try {
    return call_fast(function, argument);
  } catch (const py::error_already_set& error) {
    if (error.matches(is_main_thread() ? PyExc_RecursionError : PyExc_Exception)) throw;
    // A pending call raises the very exception, but Python runs those on its main thread only.
    if (!is_main_thread() || !add_pending_raise(exception_of(error))) {
      PyThreadState_SetAsyncExc(PyThread_get_thread_ident(), error.type().ptr());
    }
    return fallback;
  }
}

void register_error_translator() {
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      raise(translate(std::move(thrown)));
    } catch (py::error_already_set& error) {
      error.restore();  // Making the exception runs Python code, in which Ctrl-C may be handled.
    }
  });
}

}  // namespace oxcart::python
