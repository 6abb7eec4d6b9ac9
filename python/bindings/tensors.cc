#include "tensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <climits>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "gil.h"
#include "ndarrays.h"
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
  if (!answer) PyErr_Clear();
  return answer;
}

// DLPack would export a conjugate or negative view, or a zero tensor, without a word. The public
// `is_neg` gives up the GIL, so beside a busy thread each tensor would cost a switch interval.
bool is_lazy(const TorchApi& torch, py::handle tensor) {
  const auto flags = py::reinterpret_steal<py::object>(try_function(torch.lazy_flags, tensor));
  if (!flags) PyErr_Clear();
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
  PyErr_Clear();
  return std::nullopt;
}

// Gives the view a buffer that holds the storage, or returns false if it lies outside that.
bool hold_storage(const TorchApi& torch, py::object storage, Array& view) {
  const std::span<char> memory = memory_of(torch, storage);
  if (!is_inside(view, memory)) return false;
  view.buffer =
      Buffer::adopt(memory.data(), memory.size(), HeldStorage{PythonRef(std::move(storage))});
  return true;
}

bool is_nested_or_has_no_code(const TorchApi& torch, py::handle tensor) {
  const std::optional<DType> dtype = find_dtype(torch, read(torch.dtype, tensor));
  return !dtype || !dlpack::code_of(dtype->scalar) || is_true(read(torch.is_nested, tensor));
}

std::optional<ElementType> element_type_of(const TorchApi& torch, py::handle tensor,
                                           dlpack::DataType code) {
  const auto found = std::ranges::find(torch.coded_types, code, &TorchApi::CodedType::code);
  if (found == torch.coded_types.end()) return std::nullopt;
  // Torch exports its integers of fewer bits as whole bytes.
  const bool is_shared =
      found->scalar == ElementType::kUInt8 || found->scalar == ElementType::kInt8;
  const py::handle dtype = torch.dtypes[static_cast<std::size_t>(found->scalar)];
  if (is_shared && !read(torch.dtype, tensor).is(dtype)) return std::nullopt;
  return found->scalar;
}

// The fast path, which runs no Python code. Each question to torch costs about 500 instructions.
std::optional<Array> view_if_plain(const TorchApi& torch, py::handle tensor) {
  if (!is_exactly(tensor, torch.tensor_type) && !is_exactly(tensor, torch.parameter_type)) {
    return std::nullopt;
  }
  // DLPack spends a millisecond on a backtrace to refuse a nested tensor, or an odd dtype. A
  // program that has sent one asks first from then on, and other programs are spared two questions.
  static bool has_been_refused = false;
  if (has_been_refused && is_nested_or_has_no_code(torch, tensor)) return std::nullopt;
  py::object storage = storage_of(torch, tensor);
  if (!storage) return std::nullopt;
  const std::optional<dlpack::Tensor> borrowed = borrow(torch, tensor);
  has_been_refused |= !borrowed;
  const auto device = borrowed ? dlpack::device_of(borrowed->device) : std::nullopt;
  if (!device) return std::nullopt;

  // The borrowed sizes are copied before anything lets another thread change them.
  std::optional<Array> view = dlpack::view_of(
      *borrowed, {ElementType::kUndefined, borrowed->dtype.bits / CHAR_BIT, {}}, *device);
  const std::optional<ElementType> scalar = element_type_of(torch, tensor, borrowed->dtype);
  if (scalar && !is_lazy(torch, tensor) && hold_storage(torch, std::move(storage), *view)) {
    view->dtype.scalar = *scalar;
  } else {
    view.reset();
  }
  return view;
}

// `tensor` is a dense result of `open_tensor`.
Array view_opened(const TorchApi& torch, py::object tensor) {
  const DType dtype = to_dtype(read(torch.dtype, tensor));
  if (!dlpack::code_of(dtype.scalar)) tensor = call(torch.as_integers, tensor);
  py::object storage = storage_of(torch, tensor);
  if (const auto borrowed = storage ? borrow(torch, tensor) : std::nullopt) {
    Array view = dlpack::view_of(*borrowed, dtype, dlpack::device_of(borrowed->device).value());
    if (hold_storage(torch, std::move(storage), view)) return view;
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
  if (std::optional<Array> array = view_if_plain(torch, tensor)) return std::move(*array);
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

std::optional<Array> to_array_if_plain(py::handle tensor) {
  const TorchApi* const torch = imported_torch();
  return torch != nullptr ? view_if_plain(*torch, tensor) : std::nullopt;
}

// Each call into torch costs as much as copying a short sequence. So after the first item, it
// leaves other dtypes and nested tensors to DLPack, whose slow refusal can then come only once.
BorrowedTensors borrow_tensors(const py::list& items) {
  BorrowedTensors borrowed;
  const std::optional<Array> first = items.empty() ? std::nullopt : to_array_if_plain(items[0]);
  const auto code = first ? dlpack::code_of(first->dtype.scalar) : std::nullopt;
  if (!code) return borrowed;
  const TorchApi& torch = import_torch();
  const py::handle type = py::type::handle_of(items[0]);
  // Torch exports its integers of fewer bits as whole bytes.
  const bool code_is_shared =
      first->dtype.itemsize == 1 && is_integer(kind_of(first->dtype.scalar));
  const py::object dtype = read(torch.dtype, items[0]);
  borrowed.views.reserve(items.size());
  borrowed.storages.reserve(items.size());
  for (const py::handle item : items) {
    if (!is_exactly(item, type) || is_lazy(torch, item) ||
        (code_is_shared && !read(torch.dtype, item).is(dtype))) {
      break;
    }
    const py::handle storage = borrowed.storages.emplace_back(storage_of(torch, item));
    if (!storage) break;
    dlpack::Tensor exported;
    if (torch.exchange().borrow(item.ptr(), &exported) != 0) {
      PyErr_Clear();
      break;
    }
    const std::optional<ArrayDevice> device = dlpack::device_of(exported.device);
    if (!device || exported.dtype != *code || (exported.ndim > 0 && exported.strides == nullptr))
      break;
    // It is built in place, since moving an array costs as much as a call into torch.
    auto& view = std::get<Array>(borrowed.views.emplace_back(std::in_place_type<Array>));
    view.dtype.scalar = first->dtype.scalar;
    view.dtype.itemsize = first->dtype.itemsize;
    view.data = static_cast<char*>(exported.data) + exported.byte_offset;
    view.device = *device;
    for (std::int32_t dim = 0; dim < exported.ndim; ++dim) {
      view.sizes.push_back(exported.shape[dim]);
      view.strides.push_back(exported.strides[dim] * view.dtype.itemsize);
    }
    if (is_inside(view, memory_of(torch, storage))) continue;
    borrowed.views.pop_back();
    break;
  }
  return borrowed;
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
