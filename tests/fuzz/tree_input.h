#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>
#include <string>
#include <vector>

#include "codec/encoder.h"
#include "oxcart/rpc/recycling.h"
#include "support.h"

// An input is a byte of choices, then a schema, a body and blocks with separators between them.
// A block is a `u32` size and a pattern that fills it, so that inputs stay short.
// With the highest choices, the rest is a recipe for one composite tensor instead.

namespace oxcart::fuzz {

inline constexpr std::string_view kSeparator = "\xfe|~";
inline constexpr std::uint8_t kCompositeChoices = 192;
inline constexpr std::size_t kMostBlocks = 4;
inline constexpr std::size_t kLargestBlock = 4 * kSmallestBlock;
inline constexpr std::uint64_t kMaxMessageBytes = 1 << 30;

// Each buffer has its exact size, so that the sanitizer sees any overrun.
inline rpc::Message make_message(std::string_view schema, std::string_view body) {
  rpc::Message message;
  message.schema = std::make_shared<const std::string>(schema);
  message.storage = rpc::recycled_storage(body.size());
  message.body = {message.storage.get(), body.copy(message.storage.get(), body.size())};
  return message;
}

inline rpc::Block make_block(std::size_t size, std::string_view pattern) {
  constexpr std::align_val_t kAlignment{64};
  const std::shared_ptr<char> data(static_cast<char*>(operator new(size, kAlignment)),
                                   [](char* memory) { operator delete(memory, kAlignment); });
  if (pattern.empty()) pattern = std::string_view("\0", 1);
  for (std::size_t done = pattern.copy(data.get(), size); done < size; done *= 2) {
    std::memcpy(data.get() + done, data.get(), std::min(done, size - done));
  }
  return {data, size};
}

inline rpc::Message take_message(Input& in) {
  const std::string_view schema = in.take_until(kSeparator);
  rpc::Message message = make_message(schema, in.take_until(kSeparator));
  while (!in.empty() && message.blocks.size() < kMostBlocks) {
    Input block(in.take_until(kSeparator));
    const std::size_t size = block.take<std::uint32_t>() % (kLargestBlock + 1);
    message.blocks.push_back(make_block(size, block.rest()));
  }
  return message;
}

// Mostly small, and now and then close to a power of two.
inline Shape take_shape(Input& in) {
  Shape sizes(in.byte() % 6);
  for (std::int64_t& size : sizes) {
    const std::uint8_t code = in.byte();
    size = code < 192 ? code % 6 : (std::int64_t{1} << code % 63) - in.byte() % 2;
  }
  return sizes;
}

// A composite with a few small numbers in each part. Mutated bytes seldom get far into torch's
// validation, which gives no coverage, since a new shape or dtype needs new data to match.
inline rpc::Message take_composite(Input& in) {
  constexpr std::size_t kLargestPart = 1024;
  std::string body;
  put(body, Tag::kComposite);
  const auto put_shape = [&body](const Shape& sizes) {
    put_count(body, sizes.size());
    for (const std::int64_t size : sizes) put_count(body, size);
  };
  const auto kind = static_cast<CompositeKind>(in.byte() % 6);
  put(body, kind);
  put(body, in.byte() % 2 == 1);
  put_shape(take_shape(in));
  const int parts = kind == CompositeKind::kNested ? in.byte() % 4
                    : kind == CompositeKind::kCoo  ? 2
                                                   : 3;
  put_count(body, parts);
  for (int part = 0; part < parts; ++part) {
    const DType dtype = DType::of_code(in.byte()).value_or(DType::of(ElementType::kInt64));
    const Shape sizes = take_shape(in);
    put(body, ArrayKind::kTensor);
    put(body, dtype.scalar);
    put_shape(sizes);
    const std::size_t width = dtype.itemsize;
    const std::size_t nbytes = checked_nbytes(sizes, dtype.itemsize);
    for (std::size_t at = 0; at < std::min(nbytes, kLargestPart); at += width) {
      const std::uint8_t number = in.byte();
      body.push_back(static_cast<char>(number < 192 ? number % 4 : number));
      body.append(width - 1, number < 224 ? '\0' : '\xff');
    }
  }
  return make_message({"\7\1\3\6\1x\0", 7}, body);  // f(x=leaf)
}

inline rpc::Message message_for(std::uint8_t choices, Input& in) {
  return choices >= kCompositeChoices ? take_composite(in) : take_message(in);
}

inline std::string input_for(const Tree& tree, std::uint8_t choices) {
  Encoder encoder(kMaxMessageBytes);
  const rpc::Payload payload = encoder.encode(tree);
  std::string input(1, static_cast<char>(choices));
  input.append(payload.schema).append(kSeparator).append(payload.body);
  for (const std::string_view block : payload.blocks) {
    put(input.append(kSeparator), static_cast<std::uint32_t>(block.size()));
    input.append(block.substr(0, 16));
  }
  return input;
}

inline std::vector<std::string> recipe_seeds() {
  std::vector<std::string> inputs;
  // Recipes for valid tensors of one element: kind, coalesced, shape, and each part.
  const std::vector<std::vector<std::uint8_t>> recipes{
      {0, 1, 1, 2, /**/ 4, 2, 1, 1, 0, /**/ 6, 1, 1, 1},
      {1, 0, 2, 1, 2, /**/ 4, 1, 2, 0, 1, /**/ 4, 1, 1, 0, /**/ 6, 1, 1, 1},
      {3, 0, 2, 1, 2, /**/ 4, 1, 2, 0, 1, /**/ 4, 1, 1, 0, /**/ 6, 3, 1, 1, 1, 1},
      {4, 0, 3, 1, 1, 1, /**/ 3, 2, 1, 2, 0, 1, /**/ 3, 2, 1, 1, 0, /**/ 6, 4, 1, 1, 1, 1, 1},
      {5, 0, 0, 2, /**/ 6, 2, 1, 1, 1, /**/ 6, 2, 0, 1}};
  for (const auto& recipe : recipes) {
    inputs.emplace_back(1, static_cast<char>(kCompositeChoices))
        .append(recipe.begin(), recipe.end());
  }
  return inputs;
}

}  // namespace oxcart::fuzz
