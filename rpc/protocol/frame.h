#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/rpc/error.h"
#include "oxcart/rpc/message.h"

// The frames of an open link. docs/wire-format.md is their specification.

namespace oxcart::rpc {

static_assert(std::endian::native == std::endian::little, "the wire format is little-endian");

/// The other end broke the protocol. It costs that link and nothing else.
class ProtocolError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

enum class FrameKind : std::uint8_t {
  kRequest = 1,
  kReply = 2,
  kError = 3,
  kCancel = 4,
  kAck = 5,
  kGoodbye = 6,
};

inline constexpr std::size_t kMaxNameBytes = 255;
inline constexpr std::uint16_t kNoSchemaSlot = 0xffff;
inline constexpr std::uint64_t kNoTimeout = ~std::uint64_t{0};

/// It is followed by the name, the schema, a `BlockEntry` per block, the body, and the blocks
/// that are not in the arena.
struct FrameHeader {
  FrameKind kind = FrameKind::kAck;
  std::uint8_t name_bytes = 0;
  std::uint16_t schema_slot = kNoSchemaSlot;
  std::uint32_t block_count = 0;
  std::uint64_t schema_bytes = 0;
  std::uint64_t body_bytes = 0;
  std::uint64_t sequence = 0;
  std::uint64_t ack = 0;
  std::uint64_t call = 0;
  std::uint64_t timeout_ns = 0;
};
static_assert(sizeof(FrameHeader) == 56);

inline constexpr std::uint64_t kNotInArena = 0;

struct BlockEntry {
  std::uint64_t size = 0;
  std::uint64_t arena_offset = kNotInArena;
};

/// A block's place in the arena. The place is given up with this object unless it was sent.
struct Placement {
  std::uint64_t offset = kNotInArena;
  bool sent = false;
};

/// A block on its way out. With neither a copy nor a placement, it is lent by a waiting caller.
struct Cargo {
  std::string_view bytes;
  std::shared_ptr<char> copy;
  std::shared_ptr<Placement> placement;
};

/// A payload whose blocks are ready to send.
struct Parcel {
  std::string_view schema;
  std::string_view body;
  std::vector<Cargo> blocks;
};

/// A frame as it arrived. The views point into `message.storage`.
struct Frame {
  FrameHeader header;
  std::string_view name;
  std::string_view schema;
  Message message;

  std::uint64_t size() const;
};

template <typename T>
std::string_view bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

/// Takes a `T` off the front of `bytes`.
template <typename T>
T take(std::string_view& bytes) {
  if (bytes.size() < sizeof(T)) throw ProtocolError("a record is cut short");
  T value;
  const std::string_view front = bytes.substr(0, sizeof value);
  std::memcpy(&value, front.data(), front.size());
  bytes.remove_prefix(sizeof value);
  return value;
}

/// An error frame's body is never larger than this, and is accepted under any message limit.
inline constexpr std::size_t kMaxErrorBytes = 256 << 10;

std::string encode_error(const Error& error);
Error decode_error(std::string_view body);

}  // namespace oxcart::rpc
