#pragma once

#include <cstdint>

#include "oxcart/batching/array.h"
#include "oxcart/batching/copy_plan.h"
#include "ragged/layout.h"

// The copy plans of padding. Padded data has one slot for each item.

namespace oxcart {

class Slots {
 public:
  /// `padded` may be a mask, which lacks the last dims. It must outlive this.
  Slots(const Array& padded, const Raggedness& form);

  /// Where an item of `sizes` lies in the slot `row`.
  CopyPlan::Region item(std::int64_t row, c10::IntArrayRef sizes) const;
  /// Fills the rest of that slot.
  void fill_around(std::int64_t row, c10::IntArrayRef sizes, const Pattern& pattern,
                   CopyPlan& plan) const;
  /// Copies `source` in, and pads it.
  void put(std::int64_t row, const Array& source, const Pattern& pattern, CopyPlan& plan) const;

 private:
  const Array& padded_;
  Side side_;
  std::int64_t row_stride_;
  Shape sizes_;
  Shape strides_;
};

/// Makes `mask` true on real elements.
void plan_mask(const Array& mask, const RaggedLayout& layout, CopyPlan& plan);
/// Copies the items of `padded` into `packed`, which is contiguous.
void plan_unpad(const Array& packed, Packing packing, const Array& padded,
                const RaggedLayout& layout, CopyPlan& plan);

}  // namespace oxcart
