#include "groups/collectives/arithmetic.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <vector>

#include "groups/collectives/element_loops.h"
#include "oxcart/base/copy_threads.h"
#include "oxcart/base/function_ref.h"
#include "oxcart/tensor_arithmetic.h"
#include "oxcart/tree/detail/elements.h"
#include "oxcart/tree/detail/strided_copy.h"

namespace oxcart {
namespace {

std::atomic<TensorArithmetic*> installed_arithmetic{nullptr};

// One of `parts` slices of a contiguous array.
Array slice_of(const Array& array, std::int64_t part, std::int64_t parts) {
  const std::int64_t count = element_count(array.sizes);
  const std::int64_t start = count * part / parts;
  return Array::over(array.kind, array.dtype, {count * (part + 1) / parts - start},
                     array.data + start * array.dtype.itemsize);
}

// Runs a loop over each pair of contiguous arrays on the host. Each thread takes a slice of every
// pair, so that many small arrays are shared out as well as one large one.
void run_loop(std::span<const Operands> pairs, FunctionRef<void(const Array&, const Array&)> loop) {
  std::int64_t bytes = 0;
  for (const Operands& pair : pairs) bytes += static_cast<std::int64_t>(pair.target.nbytes());
  const std::int64_t parts = copy_threads_for(bytes);
  copy_on_threads(parts, [&](std::int64_t part) {
    for (const auto& [target, source] : pairs) {
      loop(slice_of(target, part, parts), slice_of(source, part, parts));
    }
  });
}

Array converted_by(void (*loop)(const Array&, const Array&), const Array& array, ElementType type) {
  const Operands pair{Array::empty(array.kind, DType::of(type), array.sizes),
                      dense_on(kCpu, array)};
  run_loop({&pair, 1}, [loop](const Array& to, const Array& from) { loop(to, from); });
  return pair.target;
}

void check_sizes(const Array& target, ShapeView sizes) {
  if (ShapeView(target.sizes) == sizes) return;
  throw std::invalid_argument(fmt::format("cannot add an array of shape {} to one of shape {}",
                                          describe(sizes), describe(target.sizes)));
}

// Gives the pairs on a GPU to `on_device`, and returns the others, ready for a loop.
std::vector<Operands> host_pairs(std::span<const Operands> pairs,
                                 FunctionRef<void(const Array&, const Array&)> on_device) {
  for (const auto& [target, source] : pairs) check_sizes(target, source.sizes);
  std::vector<Operands> on_host;
  for (const auto& [target, source] : pairs) {
    if (target.device.is_cpu()) {
      const Array dense = dense_on(kCpu, source);
      const bool is_widened_by_loop = target.dtype.scalar == ElementType::kFloat32 &&
                                      is_inexact(dense) && dense.dtype.itemsize == 2;
      on_host.push_back({target, is_widened_by_loop ? dense : as_type(dense, target.dtype.scalar)});
    } else {
      on_device(target, source.device == target.device ? source : source.to(target.device));
    }
  }
  return on_host;
}

}  // namespace

TensorArithmetic& TensorArithmetic::get() {
  TensorArithmetic* const arithmetic = installed_arithmetic.load();
  if (arithmetic != nullptr) return *arithmetic;
  throw std::invalid_argument(
      "arithmetic on a GPU, or with a sparse tensor, needs libtorch: link oxcart::oxcart");
}

TensorArithmetic* TensorArithmetic::install(TensorArithmetic* arithmetic) {
  return installed_arithmetic.exchange(arithmetic);
}

bool is_inexact(const Array& array) { return kind_of(array.dtype.scalar) >= NumberKind::kFloat; }

ElementType sum_type(const Array& array) {
  const ElementType type = promote_types(array.dtype.scalar, ElementType::kFloat32);
  return type == ElementType::kUndefined ? ElementType::kFloat32 : type;
}

Array dense_on(ArrayDevice device, const Array& array) {
  if (array.device != device) return array.to(device);
  const auto width = static_cast<std::uintptr_t>(std::max<std::int64_t>(array.dtype.itemsize, 1));
  const bool is_aligned = reinterpret_cast<std::uintptr_t>(array.data) % width == 0;
  return array.is_contiguous() && is_aligned ? array : array.clone();
}

Array as_type(const Array& array, ElementType type) {
  const ElementType from = array.dtype.scalar;
  if (from == type) return dense_on(array.device, array);
  if (!array.device.is_cpu()) {
    Array result = Array::empty(array.kind, DType::of(type), array.sizes, array.device);
    TensorArithmetic::get().assign(result, array, 1);
    return result;
  }
  if (from == ElementType::kFloat64 && kind_of(type) == NumberKind::kFloat &&
      DType::of(type).itemsize < 4) {
    return as_type(converted_by(loops::round_to_odd, array, ElementType::kFloat32), type);
  }
  return loops::can_convert(from, type) ? converted_by(loops::convert, array, type)
                                        : cast(array, type);
}

Array flat_view(const Array& array, ElementType type) {
  const DType dtype = DType::of(type);
  const std::int64_t count = static_cast<std::int64_t>(array.nbytes()) / dtype.itemsize;
  Array view = Array::over(ArrayKind::kTensor, dtype, {count}, array.data, array.buffer);
  view.device = array.device;
  return view;
}

void assign_scaled(std::span<const Operands> pairs, double factor) {
  const auto on_device = [factor](const Array& target, const Array& source) {
    TensorArithmetic::get().assign(target, source, factor);
  };
  run_loop(host_pairs(pairs, on_device),
           [factor](const Array& to, const Array& from) { loops::assign(to, from, factor); });
}

void add_scaled(std::span<const Operands> pairs, double factor) {
  const auto on_device = [factor](const Array& target, const Array& source) {
    TensorArithmetic::get().add(target, source, factor);
  };
  run_loop(host_pairs(pairs, on_device),
           [factor](const Array& to, const Array& from) { loops::add(to, from, factor); });
}

void add_scaled(const Array& target, const Composite& sparse, double factor) {
  check_sizes(target, sparse.sizes);
  Composite source = sparse;
  for (Array& part : source.parts) part = dense_on(target.device, part);
  TensorArithmetic::get().add(target, source, factor);
}

void divide(std::span<const Array> targets, double divisor) {
  std::vector<Operands> on_host;
  for (const Array& target : targets) {
    if (target.device.is_cpu()) {
      on_host.push_back({target, target});
    } else {
      TensorArithmetic::get().divide(target, divisor);
    }
  }
  run_loop(on_host, [divisor](const Array& each, const Array&) { loops::divide(each, divisor); });
}

bool are_finite(std::span<const Array> arrays) {
  std::vector<Operands> on_host;
  std::vector<Array> on_device;
  for (const Array& array : arrays) {
    // Neither the loop nor torch looks into floats of 8 bits.
    const Array wide = array.dtype.itemsize == 1 ? as_type(array, ElementType::kFloat32) : array;
    if (wide.device.is_cpu()) {
      const Array dense = dense_on(kCpu, wide);
      on_host.push_back({dense, dense});
    } else {
      on_device.push_back(wide);
    }
  }
  std::atomic<bool> is_finite{true};
  run_loop(on_host, [&is_finite](const Array& each, const Array&) {
    if (!loops::are_finite(each)) is_finite = false;
  });
  return is_finite && (on_device.empty() || TensorArithmetic::get().are_finite(on_device));
}

bool are_identical(const Array& a, const Array& b) {
  if (a.dtype != b.dtype || ShapeView(a.sizes) != ShapeView(b.sizes)) return false;
  if (a.nbytes() == 0) return true;
  const ArrayDevice device = a.device == b.device ? a.device : kCpu;
  const Array ours = flat_view(dense_on(device, a), ElementType::kUInt8);
  const Array theirs = flat_view(dense_on(device, b), ElementType::kUInt8);
  return device.is_cpu() ? std::memcmp(ours.data, theirs.data, ours.nbytes()) == 0
                         : TensorArithmetic::get().are_equal(ours, theirs);
}

}  // namespace oxcart
