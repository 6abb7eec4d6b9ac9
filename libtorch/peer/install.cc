#include <ATen/core/Tensor.h>
#include <ATen/ops/isfinite.h>
#include <ATen/ops/mul.h>

#include <cmath>
#include <complex>
#include <cstddef>
#include <span>
#include <variant>
#include <vector>

#include "oxcart/libtorch/bridge.h"
#include "oxcart/libtorch/install_peer.h"
#include "oxcart/tensor_arithmetic.h"

namespace oxcart::detail {
namespace {

class LibtorchArithmetic final : public TensorArithmetic {
 public:
  void assign(const Array& target, const Array& source, double factor) override {
    at::Tensor result = tensor_of(target);
    if (factor == 1) {
      result.copy_(tensor_of(source));
    } else {
      at::mul_out(result, tensor_of(source).to(result.scalar_type()), factor);
    }
  }

  void add(const Array& target, const Leaf& source, double factor) override {
    const at::Tensor sum = tensor_of(target);
    const auto* dense = std::get_if<Array>(&source);
    const at::Tensor term =
        dense != nullptr ? tensor_of(*dense) : tensor_of(std::get<Composite>(source));
    sum.add_(term.is_sparse() ? term.to(sum.scalar_type()) : term, factor);
  }

  void divide(const Array& target, double divisor) override { tensor_of(target).div_(divisor); }

  // A sum is much quicker than a look at each element, and is finite unless it overflows.
  bool are_finite(std::span<const Array> arrays) override {
    std::vector<at::Tensor> sums;
    sums.reserve(arrays.size());
    for (const Array& array : arrays) sums.push_back(tensor_of(array).sum());
    for (std::size_t i = 0; i < sums.size(); ++i) {
      if (std::isfinite(std::abs(sums[i].item().toComplexDouble()))) continue;
      if (!at::isfinite(tensor_of(arrays[i])).all().item<bool>()) return false;
    }
    return true;
  }

  bool are_equal(const Array& a, const Array& b) override {
    return tensor_of(a).equal(tensor_of(b));
  }
};

}  // namespace

bool install_libtorch_peer() {
  static const bool installed = [] {
    TensorArithmetic::install(new LibtorchArithmetic);  // A reducer's thread may outlast `main`.
    return true;
  }();
  return installed;
}

}  // namespace oxcart::detail
