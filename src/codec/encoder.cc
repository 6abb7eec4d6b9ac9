#include "codec/encoder.h"

#include <fmt/format.h>

#include "gifts/allocation.h"
#include "oxcart/base/cases.h"
#include "oxcart/base/function_ref.h"
#include "oxcart/batching/copy_plan.h"
#include "oxcart/batching/staging.h"
#include "oxcart/tree/detail/bytes.h"

namespace oxcart {
namespace {

void put_shape(std::string& out, const Shape& sizes) {
  if (sizes.size() > kMaxRank) {
    throw EncodeError(fmt::format("it has {} dims, and the limit is {}", sizes.size(), kMaxRank));
  }
  put_count(out, sizes.size());
  for (const std::int64_t size : sizes) put_count(out, size);
}

}  // namespace

rpc::Payload Encoder::encode(const Tree& tree, std::string_view to,
                             FunctionRef<void()> before_spending) {
  check_leaves(tree);
  if (!is_on_host(tree)) {
    downloaded_ = download(tree);
    return encode(*downloaded_, to, before_spending);
  }
  array_bytes_ = 0;
  body_.clear();
  blocks_.clear();
  gathered_.clear();
  to_ = to;
  gifts_.clear();
  given_blocks_.clear();
  const Cases put_leaf{
      [this](const Value& value) {
        if (std::holds_alternative<Failure>(value)) {
          throw EncodeError("an exception can only be returned in a batched handler's Each");
        }
        put_value(body_, value);
      },
      [this](const Array& array) {
        put(body_, Tag::kArray);
        put_array(array);
      },
      [this](const Composite& composite) {
        put(body_, Tag::kComposite);
        put_composite(composite);
      }};
  for (std::size_t i = 0; i < tree.leaves.size(); ++i) {
    try {
      std::visit(put_leaf, tree.leaves[i]);
    } catch (const EncodeError& error) {
      throw EncodeError(fmt::format("cannot send {} at {}: {}", describe(tree.leaves[i]),
                                    quote_path(tree.structure.leaf_path(i)), error.what()));
    }
  }
  if (!gifts_.empty()) {
    if (before_spending) before_spending();
    spend_gifts();
  }
  return {tree.structure.bytes(), body_, blocks_, nullptr, given_blocks_};
}

void Encoder::accept_gift(Allocation& gift) {
  if (to_.empty()) throw EncodeError("a gift can only go in a call, or in an unbatched result");
  if (gift.to != to_) {
    throw EncodeError(fmt::format("it was allocated for '{}', not '{}'", gift.to, to_));
  }
  if (gift.is_inherited()) throw EncodeError("it was allocated before a fork");
  gifts_.push_back(&gift);
}

// All or none, and last, so that a tree that is refused can be mended and sent again.
void Encoder::spend_gifts() {
  using enum Allocation::State;
  for (std::size_t spent = 0; spent < gifts_.size(); ++spent) {
    if (gifts_[spent]->state.exchange(kSent) == kGiven) continue;
    for (std::size_t i = 0; i < spent; ++i) gifts_[i]->state = kGiven;
    throw EncodeError("a gift can be sent only once; allocate another tensor");
  }
  given_blocks_.resize(blocks_.size());
}

void Encoder::put_array(const Array& array) {
  // Before any copy: an expanded view can be far larger than memory.
  const std::size_t nbytes = checked_nbytes(array.sizes, array.dtype.itemsize);
  array_bytes_ += nbytes;
  if (array_bytes_ > max_message_bytes_) {
    throw EncodeError(fmt::format("it brings the message to {} bytes, and max_message_bytes is {}",
                                  array_bytes_, max_message_bytes_));
  }

  put(body_, array.kind);
  if (array.dtype.numpy.empty()) {
    put(body_, array.dtype.scalar);
  } else {
    put(body_, kNumpyOnlyDType);
    put_string(body_, array.dtype.numpy);
    put_count(body_, array.dtype.itemsize);
  }
  put_shape(body_, array.sizes);

  Allocation* gift = Allocation::of(array.buffer);
  if (gift != nullptr && gift->state == Allocation::State::kOwned) gift = nullptr;
  if (gift != nullptr) accept_gift(*gift);

  if (nbytes >= kSmallestBlock) {
    const char* data = array.data;
    if (!array.is_contiguous()) {
      data = static_cast<const char*>(gathered_.emplace_back(array.clone().buffer).data());
    }
    blocks_.emplace_back(data, nbytes);
    if (gift != nullptr && data == gift->block.data.get()) {
      given_blocks_.resize(blocks_.size());
      given_blocks_.back() = gift->block.data;
    }
  } else if (array.is_contiguous()) {
    body_.append(array.data, nbytes);
  } else {
    body_.resize(body_.size() + nbytes);
    CopyPlan plan;
    plan.add(Array::over(array.kind, array.dtype, array.sizes, &body_[body_.size() - nbytes]),
             array);
    plan.run();
  }
}

void Encoder::put_composite(const Composite& composite) {
  put(body_, composite.kind);
  put(body_, composite.coalesced);
  put_shape(body_, composite.sizes);
  put_count(body_, composite.parts.size());
  for (const Array& part : composite.parts) put_array(part);
}

}  // namespace oxcart
