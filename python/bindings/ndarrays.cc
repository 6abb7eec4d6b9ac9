#include "ndarrays.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <array>
#include <memory>

#include "gil.h"
#include "oxcart/batching/errors.h"
#include "package.h"

namespace oxcart::python {
namespace {

struct SharedDType {
  char kind;  // As in `numpy.dtype.kind`.
  c10::ScalarType scalar;
  int number;  // As in `numpy.dtype.num`.
};

template <typename T>
constexpr int kNumber = py::dtype::num_of<T>();
constexpr int kHalfNumber = 23;

// The types that both libraries have.
constexpr std::array<SharedDType, 14> kSharedDTypes{{
    {'f', c10::kFloat, kNumber<float>},
    {'f', c10::kDouble, kNumber<double>},
    {'f', c10::kHalf, kHalfNumber},
    {'i', c10::kLong, kNumber<std::int64_t>},
    {'i', c10::kInt, kNumber<std::int32_t>},
    {'i', c10::kShort, kNumber<std::int16_t>},
    {'i', c10::kChar, kNumber<std::int8_t>},
    {'b', c10::kBool, kNumber<bool>},
    {'u', c10::kByte, kNumber<std::uint8_t>},
    {'u', c10::kUInt16, kNumber<std::uint16_t>},
    {'u', c10::kUInt32, kNumber<std::uint32_t>},
    {'u', c10::kUInt64, kNumber<std::uint64_t>},
    {'c', c10::kComplexFloat, kNumber<std::complex<float>>},
    {'c', c10::kComplexDouble, kNumber<std::complex<double>>},
}};

DType from_numpy(const py::dtype& dtype) {
  if (dtype.byteorder() != '>' && dtype.num() <= kHalfNumber) {
    for (const SharedDType& shared : kSharedDTypes) {
      if (shared.kind != dtype.kind()) continue;
      if (DType same = DType::of(shared.scalar); same.itemsize == dtype.itemsize()) return same;
    }
  }
  return {c10::ScalarType::Undefined, dtype.itemsize(),
          call(package().describe_dtype, dtype).cast<std::string>()};
}

py::dtype to_numpy(const DType& dtype) {
  if (!dtype.numpy.empty()) return call(package().parse_dtype, dtype.numpy, dtype.itemsize);
  const auto* shared = std::ranges::find(kSharedDTypes, dtype.scalar, &SharedDType::scalar);
  if (shared == kSharedDTypes.end()) throw EncodeError("NumPy has no dtype like " + dtype.name());
  return py::dtype(shared->number);
}

}  // namespace

bool is_plain_numpy(py::handle object) {
  constexpr std::uint64_t kHoldsObjects = 0x01;  // NPY_ITEM_HASOBJECT
  if (is_exactly(object, package().ndarray_type) || is_exactly(object, package().memmap_type)) {
    return (py::reinterpret_borrow<py::array>(object).dtype().flags() & kHoldsObjects) == 0;
  }
  return py::isinstance(object, package().numpy_scalar_type) &&
         (py::dtype(object.attr("dtype")).flags() & kHoldsObjects) == 0;
}

NumpyView view_numpy(py::handle object) {
  const bool is_scalar = !py::isinstance<py::array>(object);
  py::array source(py::reinterpret_borrow<py::object>(object));
  const auto rank = static_cast<std::size_t>(source.ndim());
  Array array{is_scalar ? ArrayKind::kNumpyScalar : ArrayKind::kNumpy,
              from_numpy(source.dtype()),
              Shape(source.shape(), source.shape() + rank),
              Shape(source.strides(), source.strides() + rank),
              static_cast<char*>(const_cast<void*>(source.data())),
              c10::kCPU,
              {},
              source.base().ptr()};
  return {std::move(array), std::move(source)};
}

py::object to_numpy(const Array& array) {
  if (!array.storage) return to_numpy(array.clone());
  auto storage = std::make_unique<c10::Storage>(array.storage);
  const py::capsule owner(storage.get(),
                          [](void* held) { delete static_cast<c10::Storage*>(held); });
  storage.release();  // NOLINT(bugprone-unused-return-value): the capsule has it now.
  py::array result(to_numpy(array.dtype), array.sizes, array.strides, array.data, owner);
  return array.kind == ArrayKind::kNumpyScalar ? py::object(result[py::tuple()]) : result;
}

}  // namespace oxcart::python
