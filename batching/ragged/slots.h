#pragma once

#include <cstdint>
#include <span>

#include "oxcart/batching/copy_plan.h"
#include "oxcart/batching/ragged_layout.h"
#include "oxcart/tree/array.h"

// The copy plans of padding. Padded data has one slot for each item.

namespace oxcart {

class Slots {
 public:
  /// `padded` may be a mask, which lacks the last dims. It must outlive this.
  Slots(const Array& padded, const Raggedness& form);

  /// Where an item of `sizes` lies in the slot `row`.
  CopyPlan::Region item(std::int64_t row, ShapeView sizes) const;
  /// Fills the rest of that slot.
  void fill_around(std::int64_t row, ShapeView sizes, const Pattern& pattern, CopyPlan& plan) const;
  /// Copies `source` in, and pads it.
  void put(std::int64_t row, const Array& source, const Pattern& pattern, CopyPlan& plan) const;

  /// Whether slots are contiguous, and only their first dim is ragged. The commonest case by far.
  bool are_sequences() const { return are_sequences_; }
  /// `put` for such slots, and a contiguous source of `length` on their device. A null source
  /// stands for one of `real`.
  void put_sequence(std::int64_t row, const char* source, std::int64_t length,
                    const Pattern& padding, CopyPlan& plan, const Pattern& real = {}) const {
    char* const slot = padded_.data + row * row_stride_;
    const std::int64_t used = length * strides_[0];
    const std::int64_t spare = (sizes_[0] - length) * strides_[0];
    const bool pads_left = side_ == Side::kLeft;
    plan.add_run(padded_.device, pads_left ? slot + spare : slot, source, used, real);
    plan.add_run(padded_.device, pads_left ? slot : slot + used, nullptr, spare, padding);
  }
  /// The bytes of the item of `length` in such a slot.
  std::span<const char> sequence(std::int64_t row, std::int64_t length) const {
    const std::int64_t skipped = side_ == Side::kLeft ? sizes_[0] - length : 0;
    return {padded_.data + row * row_stride_ + skipped * strides_[0],
            static_cast<std::size_t>(length * strides_[0])};
  }

 private:
  const Array& padded_;
  Side side_;
  bool are_sequences_;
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
