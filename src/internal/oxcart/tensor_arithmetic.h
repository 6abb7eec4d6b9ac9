#pragma once

#include <span>

#include "oxcart/tree/tree.h"

namespace oxcart {

/// The arithmetic that reductions and gradients leave to the program's tensor framework: all that
/// is on a GPU, and the addition of a sparse tensor to a dense one. The libtorch adapter and the
/// Python extension each install one.
///
/// A target is contiguous and owns its memory, and a source has its sizes and its device. Work on a
/// GPU is queued on the current stream. Python's takes the GIL, so no caller may hold a lock.
class TensorArithmetic {
 public:
  /// Throws `std::invalid_argument` if none is installed.
  static TensorArithmetic& get();
  /// Returns the one before. It must outlive every thread that may use it.
  static TensorArithmetic* install(TensorArithmetic* arithmetic);

  virtual ~TensorArithmetic() = default;

  /// `target = source * factor`, computed in the target's dtype.
  virtual void assign(const Array& target, const Array& source, double factor) = 0;
  /// `target += source * factor`, likewise. `source` is an array or a COO tensor.
  virtual void add(const Array& target, const Leaf& source, double factor) = 0;
  virtual void divide(const Array& target, double divisor) = 0;
  virtual bool are_finite(std::span<const Array> arrays) = 0;
  /// Of two contiguous arrays of uint8.
  virtual bool are_equal(const Array& a, const Array& b) = 0;
};

}  // namespace oxcart
