#pragma once

#include <string_view>

#include "oxcart/rpc/error.h"
#include "oxcart/rpc/name_map.h"
#include "oxcart/rpc/stats.h"

namespace oxcart::rpc {

/// How the calls over one link have ended, by function.
class CallCounters {
 public:
  /// It lasts as long as the counters. Null for a reserved function.
  CallStats* of(std::string_view function);
  void add_to(NodeStats& stats) const;

 private:
  NameMap<CallStats> functions_;
};

void count_error(CallStats& stats, ErrorKind kind);

}  // namespace oxcart::rpc
