#pragma once

#include <algorithm>
#include <array>
#include <span>
#include <variant>

#include "../batching/fake_accelerator.h"
#include "groups/collectives/arithmetic.h"
#include "oxcart/tensor_arithmetic.h"

namespace oxcart::test {

/// The arithmetic of a `FakeAccelerator`'s GPUs, which is installed for as long as it lives. It
/// computes on copies on the host.
class FakeArithmetic final : public TensorArithmetic {
 public:
  FakeArithmetic() = default;
  FakeArithmetic(const FakeArithmetic&) = delete;
  FakeArithmetic& operator=(const FakeArithmetic&) = delete;
  ~FakeArithmetic() override { install(previous_); }

  void assign(const Array& target, const Array& source, double factor) override {
    const Array host = as_type(source.to(kCpu), target.dtype.scalar);
    if (factor == 1) return Accelerator::get().copy(target, host);
    update(target,
           [&](const Array& own) { assign_scaled(std::array{Operands{own, host}}, factor); });
  }

  void add(const Array& target, const Leaf& source, double factor) override {
    const Array host = std::get<Array>(source).to(kCpu);
    update(target, [&](const Array& own) { add_scaled(std::array{Operands{own, host}}, factor); });
  }

  void divide(const Array& target, double divisor) override {
    update(target, [divisor](const Array& own) { oxcart::divide({&own, 1}, divisor); });
  }

  bool are_finite(std::span<const Array> arrays) override {
    return std::ranges::all_of(
        arrays, [](const Array& each) { return oxcart::are_finite(std::array{each.to(kCpu)}); });
  }

  bool are_equal(const Array& a, const Array& b) override {
    return are_identical(a.to(kCpu), b.to(kCpu));
  }

 private:
  static void update(const Array& target, FunctionRef<void(const Array&)> change) {
    const Array host = target.to(kCpu);
    change(host);
    Accelerator::get().copy(target, host);
  }

  TensorArithmetic* const previous_ = install(this);
};

}  // namespace oxcart::test
