#pragma once

#include <cxxabi.h>
#include <pybind11/pybind11.h>

#include <span>

#include "package.h"

// Methods that CPython calls directly. pybind11's dispatch would cost a tenth of a whole call.

namespace oxcart::python {

namespace py = pybind11;

/// Borrowed from the caller.
struct CallArguments {
  std::span<PyObject* const> positional;
  std::span<PyObject* const> names;
  std::span<PyObject* const> named;

  /// The one parameter of `function`, or null if it is optional and left out.
  py::handle only(const char* function, const char* parameter, bool is_optional = false) const;
};

/// `self` must be an instance of T's class.
template <typename T>
T& instance_of(py::handle self) {
  auto* const instance = reinterpret_cast<py::detail::instance*>(self.ptr());
  if (!instance->simple_layout) return self.cast<T&>();
  if (!instance->simple_holder_constructed) throw py::type_error("its __init__ has not run");
  return *static_cast<T*>(instance->simple_value_holder[0]);
}

using FastMethod = py::object (*)(py::handle self, const CallArguments& arguments);

template <FastMethod Method>
PyObject* call_fast_method(PyObject* self, PyObject* const* values, Py_ssize_t count,
                           PyObject* names) {
  CallArguments arguments{{values, static_cast<std::size_t>(count)}, {}, {}};
  if (names != nullptr) {
    arguments.names = {PySequence_Fast_ITEMS(names), static_cast<std::size_t>(Py_SIZE(names))};
    arguments.named = {values + count, arguments.names.size()};
  }
  try {
    return Method(self, arguments).release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const abi::__forced_unwind&) {
    throw;
  } catch (...) {
    py::detail::try_translate_exceptions();
  }
  return nullptr;
}

/// `doc` starts with "NAME($self, ...)\n--\n\n", from which `inspect` reads the signature.
template <FastMethod Method>
void def_fast(py::handle type, const char* name, const char* doc) {
  static PyMethodDef method{
      name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&call_fast_method<Method>)),
      METH_FASTCALL | METH_KEYWORDS, doc};
  type.attr(name) =
      checked(PyDescr_NewMethod(reinterpret_cast<PyTypeObject*>(type.ptr()), &method));
}

}  // namespace oxcart::python
