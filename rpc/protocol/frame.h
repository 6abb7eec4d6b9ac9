#pragma once

#include <bit>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/base/bytes.h"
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
  // A long message is announced by one of these two, and its content follows in pieces.
  kLongRequest = 7,
  kLongReply = 8,
  kPiece = 9,
  kAbort = 10,
  kNotice = 11,
  // These five need `kFeatureGrants`. The last four name a function, and have bytes in place of a
  // call.
  kFunctions = 12,
  kAsk = 13,
  kGrant = 14,
  kRecall = 15,
  kRelease = 16,
  // These three need `kFeatureStreams`.
  kItem = 17,
  kLongItem = 18,
  kItemsRead = 19,
};

using CallId = std::uint64_t;

/// Calls to the functions of one queue keep their order.
using QueueId = std::uint64_t;
inline constexpr QueueId kOwnQueue = 0;  ///< Of a function that shares none.
inline constexpr QueueId kUnknownQueue = ~QueueId{0};

/// In a request's `load`, with `kFeatureStreams`. See `Request::may_move`.
inline constexpr std::uint32_t kMayMove = 0x100;

inline constexpr std::size_t kMaxNameBytes = 255;
inline constexpr std::uint16_t kNoSlot = 0xffff;
inline constexpr std::uint64_t kNoTimeout = ~std::uint64_t{0};
/// No frame carries more content, so none holds up the next for long.
inline constexpr std::size_t kMaxContentBytes = 256 << 10;
inline constexpr std::size_t kMaxReasonBytes = 4096;  ///< Of a goodbye.
/// This many long messages may be under way in one direction.
inline constexpr std::uint16_t kTransferSlots = 64;
inline constexpr std::uint32_t kMaxBlocks = 1 << 24;

/// It is followed by the name and the content: the schema, a `BlockEntry` per block, the body,
/// and the blocks that are not in the arena.
struct FrameHeader {
  FrameKind kind = FrameKind::kAck;
  std::uint8_t name_bytes = 0;
  std::uint16_t slot = kNoSlot;  ///< Of the schema or, for a long message, of the transfer.
  std::uint32_t block_count = 0;
  std::uint64_t schema_bytes = 0;
  std::uint64_t body_bytes = 0;
  std::uint64_t ack = 0;  ///< How much of the other direction's stream the sender has acted on.
  CallId call = 0;
  std::uint64_t timeout_ns = 0;
  std::int32_t priority = 0;
  /// In an answer: the calls that its sender has yet to answer. In a cancel: 1 for a timeout. In a
  /// request: its `CallMode`, and `kMayMove`. In `kItemsRead`: the cost of those items.
  std::uint32_t load = 0;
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

/// A block on its way out. With neither a copy nor a placement, it is borrowed from its caller.
struct OutgoingBlock {
  std::string_view bytes;
  std::shared_ptr<char> copy;
  std::shared_ptr<Placement> placement;
};

/// A payload whose blocks are ready to send.
struct OutgoingMessage {
  /// The bytes that go through the stream.
  std::uint64_t content_bytes() const;
  /// Copies the schema and body, unless that has been done, so that the message can wait.
  void keep();

  std::string_view schema;
  std::string_view body;
  std::vector<OutgoingBlock> blocks{};
  std::shared_ptr<char> copy{};  ///< Of the schema and body.
};

/// A frame as it arrived. The views point into `message.storage`.
struct Frame {
  FrameHeader header;
  std::string_view name;
  std::string_view schema;
  Message message;
  std::uint64_t end = 0;            ///< The stream's position after it.
  std::uint64_t placed_bytes = 0;   ///< Of its blocks in the arena.
  bool was_long = false;            ///< It stands for the last piece of a long message.
  std::uint16_t transfer_slot = 0;  ///< The slot that the long message had.
};

[[noreturn]] void throw_malformed_record(std::string_view why);

/// Reads the fields of a frame or of a handshake's record. It throws `ProtocolError`.
using RecordReader = BasicByteReader<throw_malformed_record>;

/// The body fits one frame, however long the texts are.
std::string encode_error(const Error& error);
Error decode_error(std::string_view body);

}  // namespace oxcart::rpc
