#pragma once

#include <string>
#include <utility>

#include "protocol/link_protocol.h"

namespace oxcart::rpc {

/// Keeps a `LinkProtocol`'s output, up to `room` bytes.
class StringSink final : public ByteSink {
 public:
  std::size_t write(std::span<const std::string_view> pieces) override {
    const std::size_t before = bytes_.size();
    for (const std::string_view piece : pieces) bytes_ += piece.substr(0, room - bytes_.size());
    return bytes_.size() - before;
  }
  bool defer() override { return false; }
  void on_flushed(Backlog) override {}

  std::string take() { return std::exchange(bytes_, {}); }

  std::size_t room = std::string::npos;

 private:
  std::string bytes_;
};

}  // namespace oxcart::rpc
