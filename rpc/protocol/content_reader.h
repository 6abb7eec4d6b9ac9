#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>

#include "os/block_recycler.h"
#include "protocol/frame.h"

namespace oxcart::rpc {

/// Gives a block of the sender's arena, or throws `ProtocolError`. Null on a link without one.
using Adopt = std::function<Block(const BlockEntry&)>;

/// Collects the name and content that a header announces. Every size is checked before memory is
/// allocated for it. Its methods throw `ProtocolError`.
class ContentReader {
 public:
  /// The message may have `allowance` bytes, of which `stream_allowance` may be outside the arena.
  /// `blocks`, if given, must outlast the message's arrival.
  void start(const FrameHeader& header, std::uint64_t allowance, std::uint64_t stream_allowance,
             BlockRecycler* blocks = nullptr);

  bool done() const { return room_.empty(); }
  std::span<char> room() const { return room_; }
  void advance(std::size_t count);
  /// The message's size, as far as it is known: blocks count once their table has come.
  std::uint64_t announced() const { return announced_; }
  /// Only now are blocks adopted, so a message that is aborted leaves them with their sender.
  Frame&& finish(const Adopt& adopt);

 private:
  void check_table();
  void charge(std::uint64_t bytes, bool streamed);

  BlockRecycler* blocks_ = nullptr;
  Frame frame_;
  std::span<char> room_;
  bool has_table_ = false;
  RecordReader table_;
  RecordReader entries_left_;
  std::uint64_t announced_ = 0;
  std::uint64_t allowance_ = 0;
  std::uint64_t stream_allowance_ = 0;
};

}  // namespace oxcart::rpc
