#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "oxcart/tree/tree.h"

// Between torch's Python objects and the core's types. Everything here needs the GIL, and may let
// other threads take it for a moment. What makes one of torch's objects imports torch if need be.

namespace oxcart::python {

namespace py = pybind11;

/// What a tensor in a tree becomes in Python.
enum class Arrays : std::uint8_t {
  kTensors,  ///< NumPy's arrays all the same, where torch is not installed.
  kNumpy,
};

/// It never imports torch.
bool is_tensor(py::handle object);

/// An `Array` or a `Composite`, or nothing for a subclass that keeps its data in a way of its own.
/// It shares the tensor's memory, unless that is a conjugate or negative view or is on another kind
/// of device. The buffers hold the storage, and any thread may drop them without the GIL.
/// Throws `TypeError` for what is no tensor, and `EncodeError` for one that has no data.
std::optional<Leaf> to_leaf(py::handle tensor);
/// Likewise, for a tensor that must be dense.
Array to_array(py::handle tensor);
/// Likewise, or nothing if the tensor is not dense, is of a subclass or would have to be copied.
std::optional<Array> to_array_if_plain(py::handle tensor);
/// Likewise, for a tensor that will only be read. A small one is copied, which is quicker.
std::optional<Array> capture_if_plain(py::handle tensor);

/// Views of the items, if all are plain tensors on the CPU. Nothing holds their memory, so they are
/// valid only until Python code runs or the GIL is given up.
std::optional<std::vector<Leaf>> borrow_tensors(const py::list& items);
bool any_requires_grad(const py::list& tensors);

/// Shares the memory if the array owns it and is contiguous, and copies otherwise.
py::object to_tensor(const Array& array);
/// Never copies, so an array with no buffer must outlive the tensor. No stride may be negative.
/// A buffer from `to_array` gives a tensor on that very storage, by which torch's allocators know
/// their blocks.
py::object view_as_tensor(const Array& array);
/// Validates a private copy of the indices. Throws `EncodeError`.
py::object to_tensor(const Composite& composite);
/// Whether `to_tensor` would neither run Python code nor let another thread run.
bool converts_natively(const Array& array);

/// A tensor, a NumPy array or scalar, or a BatchSize, according to the array's kind.
py::object from_array(const Array& array, Arrays arrays = Arrays::kTensors);
py::object from_composite(const Composite& composite, Arrays arrays = Arrays::kTensors);

/// Throws `EncodeError` unless it is a `torch.dtype` that a dense array can have.
DType to_dtype(py::handle dtype);
/// Throws `EncodeError` if torch lacks it.
py::object to_torch_dtype(const DType& dtype);
/// From a `torch.device` or its text. It never imports torch. Throws `std::invalid_argument`.
ArrayDevice to_device(py::handle device);
py::object to_torch_device(ArrayDevice device);

}  // namespace oxcart::python
