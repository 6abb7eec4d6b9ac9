#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace oxcart::rpc {

/// The schemas that have crossed a link in one direction. The sender picks the slots, so both
/// ends' tables stay alike with no messages of their own.
class SchemaTable {
 public:
  static constexpr std::uint16_t kSlots = 256;
  static constexpr std::size_t kMaxSchemaBytes = 64 << 10;

  struct Reference {
    std::uint16_t slot;
    std::string_view bytes;  ///< Empty when the receiver has them in `slot` already.
  };

  /// The sender's side.
  Reference refer(std::string_view schema);
  /// The receiver's side. Throws `ProtocolError`.
  std::shared_ptr<const std::string> resolve(Reference reference);

 private:
  std::array<std::shared_ptr<const std::string>, kSlots> slots_;
  std::uint16_t last_ = 0;  // The slot that the sender tries before it hashes.
};

}  // namespace oxcart::rpc
