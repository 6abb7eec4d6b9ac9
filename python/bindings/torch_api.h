#pragma once

#include <pybind11/pybind11.h>

#include <optional>
#include <vector>

#include "oxcart/tree/dlpack.h"
#include "torch_abi.h"

// The extension links no part of torch. It finds what it needs through Python, at run time.
// Everything here needs the GIL.

namespace oxcart::python {

namespace py = pybind11;

/// Like those of `Package`, these objects are never released.
struct TorchApi {
  /// Throws if this torch is too old to have it.
  const dlpack::ExchangeApi& exchange() const;

  const dlpack::ExchangeApi* exchange_table = nullptr;
  dlpack::DeviceKind gpu_kind = dlpack::DeviceKind::kCuda;
  /// By the value of `ElementType`. One that this torch lacks is null.
  std::vector<py::handle> dtypes;
  /// Likewise, DLPack's code for each of those that has one.
  std::vector<std::optional<dlpack::DataType>> codes;
  /// Without it, every tensor takes the slow path.
  std::optional<TorchAbi> abi;

  py::handle module;
  py::handle tensor_type;
  py::handle parameter_type;
  py::handle storage_type;
  py::handle is_grad_enabled;
  py::handle clear_autocast_cache;
  py::handle get_num_threads;
  py::handle lazy_flags;  // What torch.save asks: a dict that is empty for a plain tensor.
  // Attributes of Tensor
  py::handle dtype;
  py::handle is_nested;
  py::handle requires_grad;
  // Methods of Tensor
  py::handle untyped_storage;
  // Methods of UntypedStorage
  py::handle storage_address;
  py::handle storage_size;
  // oxcart._trees.tensors
  py::handle open_tensor;
  py::handle compose;
  py::handle as_integers;
  py::handle on_storage;
};

/// Null until the program has imported torch.
const TorchApi* imported_torch();
/// Imports torch if need be. Raises an ImportError that says how to install it.
const TorchApi& import_torch();
/// Whether torch is installed.
bool has_torch();

}  // namespace oxcart::python
