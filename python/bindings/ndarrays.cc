#include "ndarrays.h"

#include <pybind11/numpy.h>

#include <algorithm>
#include <array>
#include <memory>

#include "gil.h"
#include "oxcart/tree/errors.h"
#include "package.h"

namespace oxcart::python {
namespace {

struct SharedDType {
  char kind;  // As in `numpy.dtype.kind`.
  ElementType scalar;
  int number;  // As in `numpy.dtype.num`.
};

template <typename T>
constexpr int kNumber = py::dtype::num_of<T>();
constexpr int kHalfNumber = 23;

// The types that both libraries have.
constexpr std::array<SharedDType, 14> kSharedDTypes{{
    {'f', ElementType::kFloat32, kNumber<float>},
    {'f', ElementType::kFloat64, kNumber<double>},
    {'f', ElementType::kFloat16, kHalfNumber},
    {'i', ElementType::kInt64, kNumber<std::int64_t>},
    {'i', ElementType::kInt32, kNumber<std::int32_t>},
    {'i', ElementType::kInt16, kNumber<std::int16_t>},
    {'i', ElementType::kInt8, kNumber<std::int8_t>},
    {'b', ElementType::kBool, kNumber<bool>},
    {'u', ElementType::kUInt8, kNumber<std::uint8_t>},
    {'u', ElementType::kUInt16, kNumber<std::uint16_t>},
    {'u', ElementType::kUInt32, kNumber<std::uint32_t>},
    {'u', ElementType::kUInt64, kNumber<std::uint64_t>},
    {'c', ElementType::kComplex64, kNumber<std::complex<float>>},
    {'c', ElementType::kComplex128, kNumber<std::complex<double>>},
}};

py::dtype to_numpy(const DType& dtype) {
  if (!dtype.numpy.empty()) return call(package().parse_dtype, dtype.numpy, dtype.itemsize);
  const auto* shared = std::ranges::find(kSharedDTypes, dtype.scalar, &SharedDType::scalar);
  if (shared == kSharedDTypes.end()) throw EncodeError("NumPy has no dtype like " + dtype.name());
  return py::dtype(shared->number);
}

}  // namespace

DType from_numpy(const py::dtype& dtype) {
  if (dtype.byteorder() != '>' && dtype.num() <= kHalfNumber) {
    for (const SharedDType& shared : kSharedDTypes) {
      if (shared.kind != dtype.kind()) continue;
      if (DType same = DType::of(shared.scalar); same.itemsize == dtype.itemsize()) return same;
    }
  }
  return {ElementType::kUndefined, dtype.itemsize(),
          call(package().describe_dtype, dtype).cast<std::string>()};
}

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
              kCpu,
              {},
              source.base().ptr()};
  return {std::move(array), std::move(source)};
}

bool numpy_has(const DType& dtype) {
  return !dtype.numpy.empty() || std::ranges::find(kSharedDTypes, dtype.scalar,
                                                   &SharedDType::scalar) != kSharedDTypes.end();
}

py::object to_numpy(const Array& array) {
  if (!array.buffer) return to_numpy(array.clone());
  auto storage = std::make_unique<Buffer>(array.buffer);
  const py::capsule owner(storage.get(), [](void* held) { delete static_cast<Buffer*>(held); });
  storage.release();  // NOLINT(bugprone-unused-return-value): the capsule has it now.
  py::array result(to_numpy(array.dtype), array.sizes, array.strides, array.data, owner);
  return array.kind == ArrayKind::kNumpyScalar ? py::object(result[py::tuple()]) : result;
}

}  // namespace oxcart::python
