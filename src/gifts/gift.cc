#include "oxcart/gift.h"

#include <stdexcept>

#include "gifts/allocation.h"

namespace oxcart {

Gift detail::make_gift(const Array& array, bool is_view, bool has_aliases) {
  Allocation* const allocation = Allocation::of(array.buffer);
  if (allocation == nullptr) {
    throw std::invalid_argument(
        "only a tensor from a peer's allocate can be given; pass any other as it is");
  }
  if (allocation->is_inherited()) {
    throw std::invalid_argument("this tensor was allocated before a fork; allocate another");
  }
  if (is_view || !array.is_contiguous() || array.nbytes() != allocation->block.size) {
    throw std::invalid_argument("give takes the whole tensor that allocate returned, not a view");
  }
  if (has_aliases) {
    throw std::invalid_argument(
        "a view, array or other handle of this tensor is still alive, and could change it after it "
        "is given; delete those first");
  }
  auto owned = Allocation::State::kOwned;
  if (!allocation->state.compare_exchange_strong(owned, Allocation::State::kGiven)) {
    throw std::invalid_argument("this tensor has been given already");
  }
  return Gift(array);
}

const std::string& detail::recipient_of(const Gift& gift) {
  return Allocation::of(Registered<Gift>::flatten(gift).buffer)->to;
}

Gift give(Array&& array) {
  Gift gift = detail::make_gift(array, false, array.buffer.use_count() > 1);
  array = {};
  return gift;
}

}  // namespace oxcart
