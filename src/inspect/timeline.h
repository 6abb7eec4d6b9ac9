#pragma once

#include <span>
#include <string>

#include "oxcart/rpc/clock.h"

namespace oxcart {

/// One peer's part of a trace.
struct Recording {
  std::string peer;
  std::string records;
  Duration clock_ahead{};  ///< How far its clock is ahead of the tracer's.
  TimePoint end;           ///< By its own clock, like the records.
  bool has_dropped = false;
};

/// Joins the peers' records of each call. Throws `EncodeError` if they are malformed.
std::string to_trace_json(std::span<const Recording> recordings);

}  // namespace oxcart
