#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>

#include "protocol/content_reader.h"
#include "protocol/frame.h"

namespace oxcart::rpc {

/// Turns a byte stream into frames, without I/O. It says where the next bytes belong, so each is
/// copied once, and into private memory before it is looked at. The stream may go on over another
/// connection, from any byte.
class FrameDecoder {
 public:
  FrameDecoder(std::uint64_t max_message_bytes, Adopt adopt);
  FrameDecoder(const FrameDecoder&) = delete;
  FrameDecoder& operator=(const FrameDecoder&) = delete;

  std::uint64_t position() const { return position_; }
  /// Where the next bytes go. Never empty.
  std::span<char> room();
  /// Says that `count` bytes of `room()` were filled. The last piece of a long message gives the
  /// whole, as a request or reply. Throws `ProtocolError`, which is final.
  std::optional<Frame> advance(std::size_t count);

  /// Makes room for the message that `head` announces, which may have up to `allowance` bytes.
  void open_transfer(const Frame& head, std::uint64_t allowance);
  /// See `ContentReader::announced`. The slot must be in use.
  std::uint64_t announced(std::uint16_t slot) const { return transfers_.at(slot).announced(); }

 private:
  enum class Stage : std::uint8_t { kHeader, kContent, kPiece };

  void start_frame();
  ContentReader& transfer_of(const FrameHeader& header);
  std::optional<Frame> finish_frame();
  Frame finish_piece();

  std::uint64_t max_message_bytes_;
  Adopt adopt_;
  std::shared_ptr<BlockRecycler> blocks_ = std::make_shared<BlockRecycler>();
  std::uint64_t position_ = 0;

  Stage stage_ = Stage::kHeader;
  FrameHeader header_;
  std::size_t left_ = sizeof header_;  // Of the header or the piece.
  ContentReader content_;
  ContentReader* transfer_ = nullptr;  // The long message that the piece belongs to.
  std::map<std::uint16_t, ContentReader> transfers_;
};

}  // namespace oxcart::rpc
