#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <string_view>

#include "transport/stream.h"

namespace oxcart::rpc {

/// The bytes that a stream has not taken yet.
class Outbox {
 public:
  bool empty() const { return chunks_.empty(); }

  void add_copy(std::string_view bytes);
  /// `bytes` lie in `owner` or, without one, are lent by the caller of the call `lender`.
  void add(std::string_view bytes, std::shared_ptr<char> owner, std::uint64_t lender);
  /// Copies what that call's caller lent, so that it may return.
  void end_loan(std::uint64_t lender);

  /// Writes until the stream takes no more.
  void flush(Stream& stream);
  void clear() { chunks_.clear(); }

 private:
  struct Chunk {
    std::string copied;  // Used when `kept` is empty. Small pieces are joined here.
    std::string_view kept;
    std::shared_ptr<char> owner;
    std::uint64_t lender = 0;
    std::size_t written = 0;

    std::string_view rest() const {
      return (kept.empty() ? std::string_view(copied) : kept).substr(written);
    }
  };

  std::deque<Chunk> chunks_;
};

}  // namespace oxcart::rpc
