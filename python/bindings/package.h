#pragma once

#include <pybind11/pybind11.h>

namespace oxcart::python {

namespace py = pybind11;

/// The Python objects that the bindings use. They are never released, so they stay valid while
/// the interpreter shuts down. The modules that they come from do not import this extension.
struct Package {
  // oxcart._checks
  py::handle check_integer;
  py::handle check_mask;
  // oxcart._errors
  py::handle make_error;
  py::handle describe_error;
  // oxcart._trees.containers
  py::handle each_type;
  py::handle same_type;
  py::handle batch_size_type;
  py::handle open_container;
  py::handle build_container;
  py::handle open_any_container;
  py::handle build_any_container;
  // oxcart._trees.values
  py::handle open_value;
  py::handle build_value;
  // oxcart._trees.arrays
  py::handle describe_dtype;
  py::handle parse_dtype;
  py::handle as_numpy;
  // oxcart._optional
  py::handle imported_torch;
  py::handle has_torch;
  py::handle load_tensor_support;
  // oxcart._calls.handler_modes
  py::handle start_handler;
  // oxcart._exit
  py::handle enlist_thread;
  // oxcart._import_hook
  py::handle install_import_hook;
  // Other libraries
  py::handle ordered_dict_type;
  py::handle mapping_type;
  py::handle ndarray_type;
  py::handle memmap_type;
  py::handle numpy_scalar_type;
  py::handle pickle_dumps;
  py::handle pickle_loads;
  py::handle modules;     ///< `sys.modules`.
  py::handle torch_name;  ///< Its key for torch.
};

void load_package();
const Package& package();

/// Takes over the result of a Python C function, or throws the error that it has set.
inline py::object checked(PyObject* result) {
  if (result == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline bool is_exactly(py::handle object, py::handle type) {
  return py::type::handle_of(object).is(type);
}

}  // namespace oxcart::python
