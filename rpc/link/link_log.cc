#include "link/link_log.h"

#include <fmt/format.h>

namespace oxcart::rpc {

LinkLog::Entries LinkLog::catch_up(const LinkProtocol& protocol, std::string_view peer,
                                   std::string_view transport) {
  using State = LinkProtocol::State;
  const State before = std::exchange(state_, protocol.state());
  const std::uint64_t old_stream = std::exchange(stream_, protocol.stream());
  const bool was_meant = protocol.was_orderly() || before == State::kClosing;
  const LogLevel level = was_meant ? LogLevel::kInfo : LogLevel::kWarning;

  Entries entries;
  if (old_stream != stream_ && old_stream != 0) {
    entries.emplace_back(level,
                         fmt::format("the link to '{}' ended: {}", peer, protocol.last_error()));
  }
  if (old_stream != stream_ && stream_ != 0) {
    entries.emplace_back(LogLevel::kInfo, fmt::format("linked to '{}' over {}", peer, transport));
  } else if (state_ == State::kCut) {
    entries.emplace_back(level, fmt::format("the link to '{}' was cut, and may resume: {}", peer,
                                            protocol.last_error()));
  } else if (state_ == State::kOpening) {
    entries.emplace_back(LogLevel::kInfo, fmt::format("the link to '{}' has resumed", peer));
  }
  return entries;
}

}  // namespace oxcart::rpc
