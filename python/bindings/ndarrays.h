#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include "oxcart/tree/array.h"

namespace oxcart::python {

namespace py = pybind11;

/// A NumPy array or scalar whose bytes are all that there is to it.
bool is_plain_numpy(py::handle object);

DType from_numpy(const py::dtype& dtype);

struct NumpyView {
  Array array;
  py::object owner;  ///< Keeps the array's memory alive.
};

/// Needs `is_plain_numpy(object)`.
NumpyView view_numpy(py::handle object);
/// Whether `to_numpy` takes arrays of that type.
bool numpy_has(const DType& dtype);
py::object to_numpy(const Array& array);

}  // namespace oxcart::python
