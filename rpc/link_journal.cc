#include "link_journal.h"

#include <fmt/format.h>

namespace oxcart::rpc {

LinkJournal::Entries LinkJournal::catch_up(const Session& session, std::string_view peer,
                                           std::string_view transport) {
  using State = Session::State;
  const State before = std::exchange(state_, session.state());
  const std::uint64_t old_stream = std::exchange(stream_, session.stream());
  const bool was_meant = session.was_orderly() || before == State::kClosing;
  const LogLevel level = was_meant ? LogLevel::kInfo : LogLevel::kWarning;

  Entries entries;
  if (old_stream != stream_ && old_stream != 0) {
    entries.emplace_back(level,
                         fmt::format("the link to '{}' ended: {}", peer, session.last_error()));
  }
  if (old_stream != stream_ && stream_ != 0) {
    entries.emplace_back(LogLevel::kInfo, fmt::format("linked to '{}' over {}", peer, transport));
  } else if (state_ == State::kCut) {
    entries.emplace_back(level, fmt::format("the link to '{}' was cut, and may resume: {}", peer,
                                            session.last_error()));
  } else if (state_ == State::kOpening) {
    entries.emplace_back(LogLevel::kInfo, fmt::format("the link to '{}' has resumed", peer));
  }
  return entries;
}

}  // namespace oxcart::rpc
