#include "torch_abi.h"

#include <dlfcn.h>

#include <cstdint>
#include <cstring>
#include <string>

#include "gil.h"

namespace oxcart::python {

std::optional<TorchAbi> TorchAbi::find(py::handle torch) {
  // An `at::Tensor` is one pointer, which Python knows as `_cdata`.
  const py::object sample = call(torch.attr("Tensor"));
  std::uintptr_t pointer = 0;
  std::memcpy(&pointer, handle_of(sample), sizeof pointer);
  if (!py::int_(pointer).equal(py::getattr(sample, "_cdata", py::none()))) return std::nullopt;

  // A search from torch's extension reaches the libraries that it has loaded.
  const auto path = py::module_::import("os").attr("fsencode")(torch.attr("_C").attr("__file__"));
  void* const library = dlopen(path.cast<std::string>().c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (library == nullptr) return std::nullopt;
  const auto load = [library]<typename Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    return function != nullptr;
  };

  TorchAbi abi;
  std::int32_t (*strided)() = nullptr;
  if (!load(strided, "aoti_torch_layout_strided") || !load(abi.layout_, "aoti_torch_get_layout") ||
      !load(abi.dtype_, "aoti_torch_get_dtype") ||
      !load(abi.storage_offset_, "aoti_torch_get_storage_offset") ||
      !load(abi.storage_size_, "aoti_torch_get_storage_size")) {
    return std::nullopt;
  }
  abi.strided_ = strided();
  load(abi.is_conj_, "torch_is_conj");
  load(abi.is_neg_, "torch_is_neg");
  // Not of the stable ABI, but its name says all of its signature that matters.
  load(abi.clear_autocast_cache_, "_ZN2at8autocast11clear_cacheEv");
  return abi;
}

}  // namespace oxcart::python
