#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "oxcart/rpc/options.h"
#include "protocol/link_protocol.h"

namespace oxcart::rpc {

/// Follows a link's state, and puts its changes into words for the log.
class LinkLog {
 public:
  using Entries = std::vector<std::pair<LogLevel, std::string>>;

  bool is_behind(const LinkProtocol& protocol) const {
    return state_ != protocol.state() || stream_ != protocol.stream();
  }
  std::uint64_t stream() const { return stream_; }
  /// `transport` is that of the present connection.
  Entries catch_up(const LinkProtocol& protocol, std::string_view peer, std::string_view transport);

 private:
  LinkProtocol::State state_ = LinkProtocol::State::kDown;
  std::uint64_t stream_ = 0;
};

}  // namespace oxcart::rpc
