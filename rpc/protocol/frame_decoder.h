#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "protocol/frame.h"

namespace oxcart::rpc {

/// Turns a byte stream into frames, without I/O. It says where the next bytes belong, so each is
/// copied once, and into private memory before it is looked at.
class FrameDecoder {
 public:
  /// Gives a block of the sender's arena, or throws `ProtocolError`.
  using Adopt = std::function<Block(const BlockEntry&)>;

  FrameDecoder(std::uint64_t max_message_bytes, Adopt adopt);
  FrameDecoder(const FrameDecoder&) = delete;
  FrameDecoder& operator=(const FrameDecoder&) = delete;

  /// Where the next bytes go. Never empty.
  std::span<char> room() const { return room_; }
  /// Says that `count` bytes of `room()` were filled. Throws `ProtocolError`, which is final.
  std::optional<Frame> advance(std::size_t count);

 private:
  enum class Stage : std::uint8_t { kHeader, kFront, kBlocks };

  void expect_header();
  void expect_front();
  void split_front();
  void expect_block();
  void charge(std::uint64_t bytes);

  std::uint64_t max_message_bytes_;
  Adopt adopt_;

  Stage stage_ = Stage::kHeader;
  std::span<char> room_;
  Frame frame_;
  std::string_view entries_;  // The part of the block table that is still to come.
  std::uint64_t allowance_ = 0;
};

}  // namespace oxcart::rpc
