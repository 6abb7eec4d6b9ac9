#include "protocol/call_counters.h"

#include <string>

#include "oxcart/rpc/names.h"

namespace oxcart::rpc {

CallStats* CallCounters::of(std::string_view function) {
  if (is_reserved(function)) return nullptr;
  const bool has_room =
      functions_.size() < NodeStats::kMaxFunctions || functions_.find(function) != nullptr;
  return &functions_.find_or_add(has_room ? function : NodeStats::kOtherFunctions).second;
}

void CallCounters::add_to(NodeStats& stats) const {
  for (const auto& [function, more] : functions_) {
    const bool has_room =
        stats.calls.size() < NodeStats::kMaxFunctions || stats.calls.contains(function);
    CallStats& sum = stats.calls[has_room ? function : std::string(NodeStats::kOtherFunctions)];
    sum.succeeded += more.succeeded;
    sum.failed += more.failed;
    sum.timed_out += more.timed_out;
    sum.cancelled += more.cancelled;
    sum.lost += more.lost;
    sum.refused += more.refused;
    sum.latency += more.latency;
  }
}

void count_error(CallStats& stats, ErrorKind kind) {
  switch (kind) {
    case ErrorKind::kTimeout:
      ++stats.timed_out;
      return;
    case ErrorKind::kCancelled:
      ++stats.cancelled;
      return;
    case ErrorKind::kPeerLost:
    case ErrorKind::kSessionLost:
      ++stats.lost;
      return;
    case ErrorKind::kNoSuchFunction:
    case ErrorKind::kOverloaded:
    case ErrorKind::kAuth:
      ++stats.refused;
      return;
    default:
      ++stats.failed;
  }
}

}  // namespace oxcart::rpc
