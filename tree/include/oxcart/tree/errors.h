#pragma once

#include <stdexcept>

namespace oxcart {

/// Something cannot be made into a tree, or bytes do not hold one.
class EncodeError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An item does not fit a batch, or a result cannot be split.
class BatchError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace oxcart
