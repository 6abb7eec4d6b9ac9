#include "torch_api.h"

#include <cstdint>
#include <limits>
#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "gil.h"
#include "package.h"

namespace oxcart::python {
namespace {

const TorchApi* loaded_torch = nullptr;

py::handle keep(py::object object) { return object.release(); }

const dlpack::ExchangeApi* find_exchange_table(py::handle tensor_type) {
  const py::object capsule = py::getattr(tensor_type, "__dlpack_c_exchange_api__", py::none());
  if (capsule.is_none()) return nullptr;
  const auto* table = static_cast<const dlpack::ExchangeApi*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (table == nullptr) throw py::error_already_set();
  while (table != nullptr && table->version.major != dlpack::Version().major) table = table->older;
  return table;
}

std::vector<py::handle> find_dtypes(py::handle torch) {
  const py::dict names = torch.attr("__dict__");
  std::vector<py::handle> dtypes;
  for (std::uint8_t code = 0; code < std::numeric_limits<std::uint8_t>::max(); ++code) {
    const std::optional<DType> dtype = DType::of_code(code);
    if (!dtype || !names.contains(dtype->name())) continue;
    dtypes.resize(code);
    dtypes.push_back(keep(names[dtype->name().c_str()]));
  }
  return dtypes;
}

std::vector<std::optional<dlpack::DataType>> find_codes(const std::vector<py::handle>& dtypes) {
  std::vector<std::optional<dlpack::DataType>> codes(dtypes.size());
  for (std::size_t value = 0; value < dtypes.size(); ++value) {
    if (dtypes[value]) codes[value] = dlpack::code_of(static_cast<ElementType>(value));
  }
  return codes;
}

TorchApi find_torch() {
  const py::object helpers = call(package().load_tensor_support);
  const py::module_ torch = py::module_::import("torch");
  const py::object tensor = torch.attr("Tensor");
  const py::object storage = torch.attr("UntypedStorage");
  const std::vector<py::handle> dtypes = find_dtypes(torch);
  const bool is_rocm = !torch.attr("version").attr("hip").is_none();
  return {.exchange_table = find_exchange_table(tensor),
          .gpu_kind = is_rocm ? dlpack::DeviceKind::kRocm : dlpack::DeviceKind::kCuda,
          .dtypes = dtypes,
          .codes = find_codes(dtypes),
          .abi = TorchAbi::find(torch),
          .module = keep(torch),
          .tensor_type = keep(tensor),
          .parameter_type = keep(torch.attr("nn").attr("Parameter")),
          .storage_type = keep(storage),
          .is_grad_enabled = keep(torch.attr("is_grad_enabled")),
          .clear_autocast_cache = keep(torch.attr("clear_autocast_cache")),
          .get_num_threads = keep(torch.attr("get_num_threads")),
          .lazy_flags = keep(torch.attr("_C").attr("_get_tensor_metadata")),
          .dtype = keep(tensor.attr("dtype")),
          .is_nested = keep(tensor.attr("is_nested")),
          .requires_grad = keep(tensor.attr("requires_grad")),
          .untyped_storage = keep(tensor.attr("untyped_storage")),
          .storage_address = keep(storage.attr("data_ptr")),
          .storage_size = keep(storage.attr("nbytes")),
          .open_tensor = keep(helpers.attr("open_tensor")),
          .compose = keep(helpers.attr("compose")),
          .as_integers = keep(helpers.attr("as_integers")),
          .on_storage = keep(helpers.attr("on_storage"))};
}

}  // namespace

const dlpack::ExchangeApi& TorchApi::exchange() const {
  if (exchange_table != nullptr) return *exchange_table;
  throw std::runtime_error("torch " + std::string(py::str(module.attr("__version__"))) +
                           " lacks version 1 of DLPack's exchange table; tensors need torch 2.11 "
                           "or later");
}

const TorchApi* imported_torch() {
  if (loaded_torch != nullptr) return loaded_torch;
  const py::handle module = PyDict_GetItem(package().modules.ptr(), package().torch_name.ptr());
  if (!module || module.is_none() || call(package().imported_torch).is_none()) return nullptr;
  return &import_torch();
}

const TorchApi& import_torch() {
  if (loaded_torch != nullptr) return *loaded_torch;
  TorchApi found = find_torch();
  // An import lets other threads run, and one of them may have got here first.
  if (loaded_torch == nullptr) loaded_torch = new TorchApi(std::move(found));
  return *loaded_torch;
}

bool has_torch() {
  static std::optional<bool> is_installed;  // To ask is to search the whole of sys.path.
  if (imported_torch() != nullptr) return true;
  if (!is_installed) is_installed = call(package().has_torch).cast<bool>();
  return *is_installed;
}

}  // namespace oxcart::python
