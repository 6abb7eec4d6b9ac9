#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "codec/format.h"
#include "oxcart/batching/tree.h"
#include "oxcart/rpc/message.h"

namespace oxcart {

/// Turns trees into payloads. The structure is the schema, and the leaves are the body and blocks.
class Encoder {
 public:
  explicit Encoder(std::uint64_t max_message_bytes) : max_message_bytes_(max_message_bytes) {}

  /// The payload points into the tree, and into the encoder until its next use.
  /// Arrays on a GPU are downloaded first. Throws `EncodeError`.
  rpc::Payload encode(const Tree& tree);

 private:
  void put_array(const Array& array);
  void put_composite(const Composite& composite);

  std::uint64_t max_message_bytes_;
  std::uint64_t array_bytes_ = 0;
  std::string body_;
  std::vector<std::string_view> blocks_;
  std::optional<Tree> downloaded_;
  std::vector<c10::Storage> gathered_;  // Contiguous copies of large strided arrays.
};

}  // namespace oxcart
