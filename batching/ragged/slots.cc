#include "ragged/slots.h"

#include <algorithm>

namespace oxcart {
namespace {

constexpr Pattern kFalse{};
constexpr Pattern kTrue{1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1, 1};

bool has_zero(ShapeView sizes) { return std::ranges::find(sizes, 0) != sizes.end(); }

void plan_unpad_sequences(const Array& packed, const Slots& slots, const RaggedLayout& layout,
                          CopyPlan& plan) {
  char* target = packed.data;
  for (std::int64_t row = 0; row < layout.rows(); ++row) {
    const std::span<const char> item = slots.sequence(row, layout.sizes[row]);
    plan.add_run(packed.device, target, item.data(), std::ssize(item));
    target += item.size();
  }
}

}  // namespace

Slots::Slots(const Array& padded, const Raggedness& form)
    : padded_(padded),
      side_(form.side),
      are_sequences_(form.batch_dim == 0 && form.dims == Shape{0} && padded.rank() > 1 &&
                     padded.nbytes() > 0 && padded.is_contiguous() && padded.sizes[1] > 1),
      row_stride_(padded.strides[form.batch_dim]),
      sizes_(padded.sizes),
      strides_(padded.strides) {
  sizes_.erase(sizes_.begin() + form.batch_dim);
  strides_.erase(strides_.begin() + form.batch_dim);
}

CopyPlan::Region Slots::item(std::int64_t row, ShapeView sizes) const {
  std::int64_t offset = row * row_stride_;
  if (side_ == Side::kLeft) {
    for (std::size_t dim = 0; dim < sizes_.size(); ++dim) {
      offset += (sizes_[dim] - sizes[dim]) * strides_[dim];
    }
  }
  char* const data = padded_.data != nullptr ? padded_.data + offset : nullptr;
  return {data, strides_, sizes, padded_.dtype.itemsize, padded_.device};
}

// For each dim, the part past the item along it, and within the item along the dims before it.
void Slots::fill_around(std::int64_t row, ShapeView sizes, const Pattern& pattern,
                        CopyPlan& plan) const {
  if (padded_.data == nullptr) return;
  Shape part = sizes_;
  char* corner = padded_.data + row * row_stride_;
  for (std::size_t dim = 0; dim < sizes_.size(); ++dim) {
    const std::int64_t spare = sizes_[dim] - sizes[dim];
    if (spare == 0) continue;
    part[dim] = spare;
    char* const start = side_ == Side::kRight ? corner + sizes[dim] * strides_[dim] : corner;
    plan.fill({start, strides_, part, padded_.dtype.itemsize, padded_.device}, pattern);
    part[dim] = sizes[dim];
    if (side_ == Side::kLeft) corner += spare * strides_[dim];
  }
}

void Slots::put(std::int64_t row, const Array& source, const Pattern& pattern,
                CopyPlan& plan) const {
  if (are_sequences_ && source.device == padded_.device && source.is_contiguous()) {
    return put_sequence(row, source.data, source.sizes[0], pattern, plan);
  }
  plan.add(item(row, source.sizes), source);
  fill_around(row, source.sizes, pattern, plan);
}

void plan_mask(const Array& mask, const RaggedLayout& layout, CopyPlan& plan) {
  if (mask.rank() == 0) return plan.add_run(mask.device, mask.data, nullptr, 1, kTrue);
  const Slots slots(mask, layout.form);
  const std::size_t covered = mask.rank() - 1;
  Shape item = layout.slot_shape();
  const bool slots_have_room = !has_zero(ShapeView(item).subspan(covered));
  for (std::int64_t row = 0; row < layout.rows(); ++row) {
    if (slots.are_sequences()) {
      slots.put_sequence(row, nullptr, layout.sizes[row], kFalse, plan, kTrue);
      continue;
    }
    layout.narrow_to_item(item, row);
    const ShapeView sizes = item;
    // An item may be empty along a dim that the mask lacks.
    const bool is_real = !slots_have_room || !has_zero(sizes.subspan(covered));
    plan.fill(slots.item(row, sizes.first(covered)), is_real ? kTrue : kFalse);
    slots.fill_around(row, sizes.first(covered), kFalse, plan);
  }
}

void plan_unpad(const Array& packed, Packing packing, const Array& padded,
                const RaggedLayout& layout, CopyPlan& plan) {
  if (packed.nbytes() == 0) return;
  const Slots slots(padded, layout.form);
  if (slots.are_sequences()) return plan_unpad_sequences(packed, slots, layout, plan);
  Shape item = layout.slot_shape();
  Shape strides = packing == Packing::kJoined ? packed.strides : Shape(item.size());
  char* target = packed.data;
  for (std::int64_t row = 0; row < layout.rows(); ++row) {
    layout.narrow_to_item(item, row);
    std::int64_t step = packed.dtype.itemsize;
    if (packing == Packing::kJoined) {
      step = item[layout.form.dims[0]] * strides[layout.form.dims[0]];
    } else {
      for (std::size_t dim = item.size(); dim-- > 0; step *= item[dim]) strides[dim] = step;
    }
    const CopyPlan::Region source = slots.item(row, item);
    plan.add({target, strides, item, packed.dtype.itemsize, packed.device}, source.data,
             source.strides);
    target += step;
  }
}

}  // namespace oxcart
