#pragma once

#include <string>
#include <utility>

#include "oxcart/tree/array.h"
#include "oxcart/tree/containers.h"

namespace oxcart {

class Gift;

namespace detail {

/// `give` for the tensor of a framework, which says what only it can know, and empties its tensor
/// afterwards. Throws `std::invalid_argument`.
Gift make_gift(const Array& array, bool is_view, bool has_aliases);
/// The peer that it was allocated for.
const std::string& recipient_of(const Gift& gift);

/// What `Peer::allocate` takes and gives for a type of dtype. The libtorch adapter adds its own,
/// and the one for `DefaultDType`.
template <typename DTypeArgument>
struct Allocated;
struct DefaultDType {};

template <>
struct Allocated<ElementType> {
  using Result = Array;
  using Sizes = ShapeView;
  static ElementType scalar_type(ElementType type) { return type; }
  static Array wrap(Array array) { return array; }
};

}  // namespace detail

/// An array's memory on its way to one peer, as part of one call's arguments or of one result. It
/// arrives as a tensor. Copies refer to the same gift.
class Gift {
 private:
  friend Gift detail::make_gift(const Array& array, bool is_view, bool has_aliases);
  friend struct Registered<Gift>;

  explicit Gift(Array array) : array_(std::move(array)) {}

  Array array_;
};

/// Takes the memory of an array from `Peer::allocate`, and leaves the array empty. Spans of its
/// elements must not be used afterwards. Throws `std::invalid_argument`, and takes nothing, for any
/// other array or for one that still has copies.
Gift give(Array&& array);

template <>
struct Registered<Gift> {
  static const Array& flatten(const Gift& gift) { return gift.array_; }
};

}  // namespace oxcart

#ifdef OXCART_LIBTORCH
#include "oxcart/libtorch/gift.h"
#endif
