#pragma once

#include <span>
#include <string>

#include "oxcart/rpc/clock.h"

namespace oxcart {

/// What one peer has given to a trace.
struct Recording {
  std::string peer;
  std::string records;
  rpc::Duration clock_ahead{};  ///< Of the tracer's.
  rpc::TimePoint end;           ///< By its own clock, like the records.
  bool has_dropped = false;
};

/// Joins the peers' records of each call. Throws `EncodeError` if they are malformed.
std::string to_trace_json(std::span<const Recording> recordings);

}  // namespace oxcart
