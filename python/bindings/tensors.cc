#include "tensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <cstring>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "errors.h"
#include "gil.h"
#include "ndarrays.h"
#include "oxcart/base/scope_exit.h"
#include "oxcart/tree/dlpack.h"
#include "oxcart/tree/errors.h"
#include "package.h"
#include "torch_api.h"
#include "values.h"

namespace oxcart::python {
namespace {

// The owner of a buffer that is a `torch.UntypedStorage`. To hold the tensor would not do, since
// `tensor.data = other` on another thread would free the memory in the middle of a copy.
struct HeldStorage {
  PythonRef storage;
};

// `attribute` is a descriptor of the object's class. Using it directly saves the lookup.
py::object read(py::handle attribute, py::handle object) {
  return checked(Py_TYPE(attribute.ptr())->tp_descr_get(attribute.ptr(), object.ptr(), nullptr));
}

bool is_true(const py::object& flag) { return flag.ptr() == Py_True; }

std::optional<DType> find_dtype(const TorchApi& torch, py::handle dtype) {
  const auto found =
      std::ranges::find_if(torch.dtypes, [dtype](auto one) { return one.is(dtype); });
  if (found == torch.dtypes.end()) return std::nullopt;
  return DType::of(static_cast<ElementType>(found - torch.dtypes.begin()));
}

// Null if torch refuses.
py::object ask(py::handle method, py::handle self) {
  auto answer = py::reinterpret_steal<py::object>(try_method(method, self));
  if (!answer) clear_error();
  return answer;
}

// DLPack would export a conjugate or negative view without a word. Python's `is_neg` gives up the
// GIL, so beside a busy thread each tensor would cost a switch interval.
bool is_lazy_view(const TorchApi& torch, py::handle tensor) {
  if (const std::optional<bool> answer = torch.abi->is_lazy_view(tensor)) return *answer;
  const auto flags = py::reinterpret_steal<py::object>(try_function(torch.lazy_flags, tensor));
  if (!flags) clear_error();
  return !flags || PyDict_GET_SIZE(flags.ptr()) > 0;
}

// Null for a tensor that has none, such as a sparse one.
py::object storage_of(const TorchApi& torch, py::handle tensor) {
  py::object storage = ask(torch.untyped_storage, tensor);
  return storage && is_exactly(storage, torch.storage_type) ? std::move(storage) : py::object();
}

// Empty for a storage that has a size but no memory, such as a zero tensor's.
std::span<char> memory_of(const TorchApi& torch, py::handle storage) {
  const py::object address = ask(torch.storage_address, storage);
  if (!address) return {};
  return {static_cast<char*>(PyLong_AsVoidPtr(address.ptr())),
          PyLong_AsSize_t(checked(try_method(torch.storage_size, storage)).ptr())};
}

// Sharded training frees a parameter's memory by shrinking its storage.
bool is_inside(const Array& array, std::span<const char> buffer) {
  auto reach = static_cast<std::size_t>(array.dtype.itemsize);
  for (std::int64_t dim = 0; dim < array.rank(); ++dim) {
    if (array.sizes[dim] == 0) return true;
    reach += (array.sizes[dim] - 1) * array.strides[dim];
  }
  const auto offset = static_cast<std::size_t>(array.data - buffer.data());
  return buffer.data() != nullptr && offset <= buffer.size() && reach <= buffer.size() - offset;
}

// Nothing if torch refuses. Its message ends in a C++ backtrace, and the slow path has a better
// one.
std::optional<dlpack::Tensor> borrow(const TorchApi& torch, py::handle tensor) {
  dlpack::Tensor borrowed;
  if (torch.exchange().borrow(tensor.ptr(), &borrowed) == 0) return borrowed;
  clear_error();
  return std::nullopt;
}

void hold(py::object storage, std::span<char> memory, Array& view) {
  view.buffer =
      Buffer::adopt(memory.data(), memory.size(), HeldStorage{PythonRef(std::move(storage))});
}

// The fast path, which runs no Python code. It makes the empty array `view` show the tensor, and
// returns the memory of its storage, which nothing holds yet. The view is filled in place, since
// moving an array costs as much as all the rest.
std::optional<std::span<char>> view_if_plain(const TorchApi& torch, py::handle tensor,
                                             Array& view) {
  if (!torch.abi ||
      (!is_exactly(tensor, torch.tensor_type) && !is_exactly(tensor, torch.parameter_type))) {
    return std::nullopt;
  }
  const auto scalar = static_cast<std::size_t>(torch.abi->dtype(tensor));
  if (scalar >= torch.codes.size() || !torch.codes[scalar] || !torch.abi->is_strided(tensor) ||
      is_lazy_view(torch, tensor)) {
    return std::nullopt;
  }
  // DLPack spends a millisecond on a backtrace to refuse a nested tensor. A program that has sent
  // one asks first from then on, and other programs are spared the question.
  static bool has_been_refused = false;
  if (has_been_refused && is_true(read(torch.is_nested, tensor))) return std::nullopt;
  const std::optional<dlpack::Tensor> borrowed = borrow(torch, tensor);
  has_been_refused |= !borrowed;
  const auto device = borrowed ? dlpack::device_of(borrowed->device) : std::nullopt;
  if (!device || borrowed->dtype != *torch.codes[scalar] ||
      (borrowed->ndim > 0 && borrowed->strides == nullptr)) {
    return std::nullopt;
  }

  view.dtype.scalar = static_cast<ElementType>(scalar);
  view.dtype.itemsize = borrowed->dtype.bits * borrowed->dtype.lanes / CHAR_BIT;
  view.data = static_cast<char*>(borrowed->data) + borrowed->byte_offset;
  view.device = *device;
  for (std::int32_t dim = 0; dim < borrowed->ndim; ++dim) {
    view.sizes.push_back(borrowed->shape[dim]);
    view.strides.push_back(borrowed->strides[dim] * view.dtype.itemsize);
  }
  // A tensor with no elements has no address. A zero tensor's storage starts at null.
  std::span<char> memory;
  if (view.data != nullptr) {
    memory = {view.data - torch.abi->storage_offset(tensor) * view.dtype.itemsize,
              static_cast<std::size_t>(torch.abi->storage_size(tensor))};
  }
  return is_inside(view, memory) ? std::optional(memory) : std::nullopt;
}

// Under a torch function mode, to ask for a storage runs Python code, and another thread may then
// give the tensor other memory.
bool is_memory_of(const TorchApi& torch, py::handle storage, std::span<const char> memory) {
  if (memory.empty()) return true;
  const std::span<const char> own = memory_of(torch, storage);
  return own.data() == memory.data() && own.size() == memory.size();
}

// Makes the empty `array` own what the tensor shows, or returns false. It copies the elements
// instead of holding the storage, if they take at most `max_copied` bytes.
bool read_into(Array& array, const TorchApi& torch, py::handle tensor, std::size_t max_copied) {
  const std::optional<std::span<char>> memory = view_if_plain(torch, tensor, array);
  if (!memory) return false;
  const std::size_t nbytes = array.nbytes();
  if (nbytes > 0 && nbytes <= max_copied && array.device.is_cpu() && array.is_contiguous()) {
    array.buffer = Buffer::allocate(nbytes);
    array.data = static_cast<char*>(std::memcpy(array.buffer.data(), array.data, nbytes));
    return true;
  }
  py::object storage = storage_of(torch, tensor);
  if (!storage || !is_memory_of(torch, storage, *memory)) return false;
  hold(std::move(storage), *memory, array);
  return true;
}

std::optional<Array> read_if_plain(py::handle tensor, std::size_t max_copied) {
  std::optional<Array> array(std::in_place);
  const TorchApi* const torch = imported_torch();
  if (torch == nullptr || !read_into(*array, *torch, tensor, max_copied)) array.reset();
  return array;
}

// `tensor` is a dense result of `open_tensor`.
Array view_opened(const TorchApi& torch, py::object tensor) {
  const DType dtype = to_dtype(read(torch.dtype, tensor));
  if (!dlpack::code_of(dtype.scalar)) tensor = call(torch.as_integers, tensor);
  py::object storage = storage_of(torch, tensor);
  if (const auto borrowed = storage ? borrow(torch, tensor) : std::nullopt) {
    Array view = dlpack::view_of(*borrowed, dtype, dlpack::device_of(borrowed->device).value());
    if (const std::span<char> memory = memory_of(torch, storage); is_inside(view, memory)) {
      hold(std::move(storage), memory, view);
      return view;
    }
  }
  call(tensor.attr("data_ptr"));  // It raises if torch has a reason of its own.
  throw EncodeError("its storage has been freed or shrunk");
}

// `parts` is an `oxcart._trees.tensors.Parts`.
Composite read_parts(py::handle parts) {
  Composite composite;
  const auto kind = parts.attr("kind").cast<std::string>();
  while (composite.kind_name() != kind) {
    composite.kind = static_cast<CompositeKind>(static_cast<int>(composite.kind) + 1);
  }
  composite.coalesced = parts.attr("coalesced").cast<bool>();
  for (const py::handle size : parts.attr("sizes")) {
    composite.sizes.push_back(size.cast<std::int64_t>());
  }
  for (const py::handle part : parts.attr("tensors")) composite.parts.push_back(to_array(part));
  return composite;
}

py::list to_list(ShapeView numbers, std::int64_t unit = 1) {
  py::list list;
  for (const std::int64_t number : numbers) list.append(number / unit);
  return list;
}

py::object import_array(const TorchApi& torch, const Array& array) {
  const dlpack::ExchangeApi& exchange = torch.exchange();
  dlpack::ManagedTensor* const exported = to_dlpack(array);
  if (!array.device.is_cpu()) exported->dl_tensor.device.device_type = torch.gpu_kind;
  void* tensor = nullptr;
  if (exchange.import_managed(exported, &tensor) != 0) throw py::error_already_set();
  return checked(static_cast<PyObject*>(tensor));
}

ElementType integer_of_size(std::int64_t itemsize) {
  if (itemsize == 1) return ElementType::kUInt8;
  if (itemsize == 2) return ElementType::kInt16;
  return itemsize == 4 ? ElementType::kInt32 : ElementType::kInt64;
}

// Why tensors cannot arrive as they are, or nothing if they can.
std::optional<std::string_view> reason_for_numpy(Arrays arrays) {
  if (arrays == Arrays::kNumpy) return "the receiver has arrays=\"numpy\"";
  if (has_torch()) return std::nullopt;
  return "the receiver has no torch; run there: pip install 'oxcart[torch]'";
}

}  // namespace

bool is_tensor(py::handle object) {
  const TorchApi* const torch = imported_torch();
  return torch != nullptr && PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(
                                                                  torch->tensor_type.ptr())) != 0;
}

std::optional<Leaf> to_leaf(py::handle tensor) {
  if (!is_tensor(tensor)) throw py::type_error("expected a tensor, not " + type_name_of(tensor));
  const TorchApi& torch = import_torch();
  if (std::optional<Array> array = to_array_if_plain(tensor)) return std::move(*array);
  const py::object opened = call(torch.open_tensor, tensor);
  if (opened.is_none()) return std::nullopt;
  if (is_tensor(opened)) return view_opened(torch, opened);
  return read_parts(opened);
}

Array to_array(py::handle tensor) {
  std::optional<Leaf> leaf = to_leaf(tensor);
  if (!leaf) throw EncodeError("a " + type_name_of(tensor) + " keeps its data in a way of its own");
  if (const auto* composite = std::get_if<Composite>(&*leaf)) {
    throw EncodeError("expected a dense tensor, not a " + composite->kind_name() + " one");
  }
  return std::get<Array>(std::move(*leaf));
}

std::optional<Array> to_array_if_plain(py::handle tensor) { return read_if_plain(tensor, 0); }

// To copy a kilobyte costs less than to make Python's object for a storage.
std::optional<Array> capture_if_plain(py::handle tensor) { return read_if_plain(tensor, 1024); }

std::optional<std::vector<Leaf>> borrow_tensors(const py::list& items) {
  const TorchApi* const torch = imported_torch();
  if (torch == nullptr) return std::nullopt;
  // A finalizer could let in a thread that replaces the memory of an earlier item.
  const bool was_collecting = PyGC_Disable() != 0;
  const ScopeExit resume([was_collecting] {
    if (was_collecting) PyGC_Enable();
  });
  std::vector<Leaf> views;
  views.reserve(items.size());
  for (const py::handle item : items) {
    auto& view = std::get<Array>(views.emplace_back(std::in_place_type<Array>));
    if (!view_if_plain(*torch, item, view) || !view.device.is_cpu()) return std::nullopt;
  }
  return views;
}

bool any_requires_grad(const py::list& tensors) {
  const TorchApi& torch = import_torch();
  for (const py::handle tensor : tensors) {
    if (is_true(read(torch.requires_grad, tensor))) return true;
  }
  return false;
}

py::object to_tensor(const Array& array) {
  return array.buffer && array.is_contiguous() ? view_as_tensor(array)
                                               : view_as_tensor(array.clone());
}

py::object view_as_tensor(const Array& array) {
  const TorchApi& torch = import_torch();
  if (const auto* held = array.buffer.owner<HeldStorage>()) {
    const std::int64_t itemsize = array.dtype.itemsize;
    const std::int64_t offset = array.nbytes() == 0 ? 0 : array.data - array.buffer.data();
    if (offset % itemsize == 0) {
      return call(torch.on_storage, held->storage.get(), to_torch_dtype(array.dtype),
                  offset / itemsize, to_list(array.sizes), to_list(array.strides, itemsize));
    }
  }
  if (dlpack::code_of(array.dtype.scalar)) return import_array(torch, array);
  const py::object dtype = to_torch_dtype(array.dtype);
  Array integers = array;
  integers.dtype = DType::of(integer_of_size(array.dtype.itemsize));
  return call(import_array(torch, integers).attr("view"), dtype);
}

py::object to_tensor(const Composite& composite) {
  py::list parts;
  for (const Array& part : composite.parts) parts.append(to_tensor(part));
  return call(import_torch().compose, composite.kind_name(), to_list(composite.sizes), parts,
              composite.coalesced);
}

bool converts_natively(const Array& array) {
  return imported_torch() != nullptr && array.device.is_cpu() &&
         dlpack::code_of(array.dtype.scalar) && array.buffer.owner<HeldStorage>() == nullptr;
}

py::object from_array(const Array& array, Arrays arrays) {
  if (array.kind == ArrayKind::kBatchSize) {
    return call(package().batch_size_type,
                to_list(ShapeView(array.sizes).first(array.sizes.size() - 1)));
  }
  if (array.kind != ArrayKind::kTensor) return to_numpy(array);
  // NumPy has nothing for a GPU, and only a function's own `device` puts an argument there.
  const std::optional<std::string_view> reason = reason_for_numpy(arrays);
  if (!reason || !array.device.is_cpu()) return to_tensor(array);
  if (numpy_has(array.dtype)) return to_numpy(array);
  throw EncodeError(fmt::format("NumPy has no dtype like {}, and {}", array.dtype.name(), *reason));
}

py::object from_composite(const Composite& composite, Arrays arrays) {
  const std::optional<std::string_view> reason = reason_for_numpy(arrays);
  if (!reason) return to_tensor(composite);
  throw EncodeError(fmt::format("NumPy has no {} arrays, and {}", composite.kind_name(), *reason));
}

DType to_dtype(py::handle dtype) {
  const TorchApi* const torch = imported_torch();
  if (auto found = torch != nullptr ? find_dtype(*torch, dtype) : std::nullopt) return *found;
  throw EncodeError(fmt::format("the dtype {} is not supported", std::string(py::repr(dtype))));
}

py::object to_torch_dtype(const DType& dtype) {
  const TorchApi& torch = import_torch();
  const auto code = static_cast<std::size_t>(dtype.scalar);
  if (code >= torch.dtypes.size() || !torch.dtypes[code]) {
    throw EncodeError(fmt::format("torch {} has no dtype like {}",
                                  std::string(py::str(torch.module.attr("__version__"))),
                                  dtype.name()));
  }
  return py::reinterpret_borrow<py::object>(torch.dtypes[code]);
}

ArrayDevice to_device(py::handle device) {
  constexpr std::string_view kIndexed = "cuda:";
  const std::string text = py::str(device);
  if (text == "cpu" || text.starts_with("cpu:")) return kCpu;
  if (text == "cuda") return ArrayDeviceType::kCuda;
  if (text.starts_with(kIndexed)) {
    const char* const end = text.data() + text.size();
    std::int8_t index = -1;
    if (std::from_chars(text.data() + kIndexed.size(), end, index).ptr == end && index >= 0) {
      return {ArrayDeviceType::kCuda, index};
    }
  }
  throw std::invalid_argument("device must be the CPU or a CUDA GPU, not " + text);
}

py::object to_torch_device(ArrayDevice device) {
  return call(import_torch().module.attr("device"), device.str());
}

}  // namespace oxcart::python
