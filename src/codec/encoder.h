#pragma once

#include "oxcart/base/function_ref.h"

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "codec/format.h"
#include "oxcart/rpc/message.h"
#include "oxcart/tree/tree.h"

namespace oxcart {

struct Allocation;

/// Turns trees into payloads. The structure is the schema, and the leaves are the body and blocks.
class Encoder {
 public:
  explicit Encoder(std::uint64_t max_message_bytes) : max_message_bytes_(max_message_bytes) {}

  /// The payload points into the tree, and into the encoder until its next use.
  /// Arrays on a GPU are downloaded first. Its gifts must be for the peer `to`, and are spent
  /// unless `before_spending` throws. Throws `EncodeError`.
  rpc::Payload encode(const Tree& tree, std::string_view to = {},
                      FunctionRef<void()> before_spending = nullptr);
  /// Adds bytes to the end of the body of the payload that it has just made.
  void append(rpc::Payload& payload, std::string_view bytes) { payload.body = body_.append(bytes); }

 private:
  void put_array(const Array& array);
  void put_composite(const Composite& composite);
  void accept_gift(Allocation& gift);
  void spend_gifts();

  std::uint64_t max_message_bytes_;
  std::uint64_t array_bytes_ = 0;
  std::string body_;
  std::vector<std::string_view> blocks_;
  std::string_view to_;
  std::vector<Allocation*> gifts_;
  std::vector<std::shared_ptr<char>> given_blocks_;  // Empty, or one for each of `blocks_`.
  std::optional<Tree> downloaded_;
  std::vector<Buffer> gathered_;  // Contiguous copies of large strided arrays.
};

}  // namespace oxcart
