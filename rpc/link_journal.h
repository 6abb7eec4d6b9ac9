#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "oxcart/rpc/options.h"
#include "protocol/session.h"

namespace oxcart::rpc {

/// Follows a session's state, and puts its changes into words for the log.
class LinkJournal {
 public:
  using Entries = std::vector<std::pair<LogLevel, std::string>>;

  bool is_behind(const Session& session) const {
    return state_ != session.state() || stream_ != session.stream();
  }
  std::uint64_t stream() const { return stream_; }
  /// `transport` is that of the present connection.
  Entries catch_up(const Session& session, std::string_view peer, std::string_view transport);

 private:
  Session::State state_ = Session::State::kDown;
  std::uint64_t stream_ = 0;
};

}  // namespace oxcart::rpc
