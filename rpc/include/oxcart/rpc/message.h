#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace oxcart::rpc {

/// Something to send. Its bytes are captured before the sending function returns.
struct Payload {
  /// Bytes that tend to repeat from message to message. A repeat costs an id on the wire.
  std::string_view schema;
  std::string_view body;
  /// Large buffers. Each arrives aligned in memory of its own, which the receiver may keep.
  std::span<const std::string_view> blocks;
  /// If set, it keeps the blocks alive and unchanged, and the link holds it in place of a copy.
  std::shared_ptr<const void> keeper{};
  /// Empty, or for each block either null or its owner, if the sender has done with it for good.
  /// One from `Node::allocate` then goes to its peer with no copy.
  std::span<const std::shared_ptr<char>> gifts{};

  std::size_t size() const {
    std::size_t total = schema.size() + body.size();
    for (const std::string_view block : blocks) total += block.size();
    return total;
  }
};

/// Writable memory, aligned to 64 bytes, that lives until its last reference dies. It may be
/// shared with the sender, so anything that needs validation must be copied out first.
struct Block {
  std::shared_ptr<char> data;
  std::size_t size = 0;
};

/// A payload as it arrived. The schema and body are in private memory.
struct Message {
  struct Release {
    void operator()(char* bytes) const noexcept;
    std::size_t size;
  };
  using Storage = std::unique_ptr<char[], Release>;

  std::shared_ptr<const std::string> schema;
  std::string_view body;
  std::vector<Block> blocks;
  Storage storage;  ///< What `body` points into.
};

}  // namespace oxcart::rpc
