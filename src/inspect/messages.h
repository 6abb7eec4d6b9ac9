#pragma once

#include <cstdint>
#include <string_view>
#include <variant>

#include "runtime/service_messages.h"

// The requests to a peer's `Inspector`. A tracer names its trace by a random id.

namespace oxcart::wire {

inline constexpr std::string_view kInspectorService = "inspector";

/// It is answered with the tree of the peer's statistics.
struct GetStats : Empty {
  static constexpr std::string_view kVerb = "stats";
};

/// It is answered with the tree `None`.
struct Ping : Empty {
  static constexpr std::string_view kVerb = "ping";
};

/// It is never answered. The peer records for as long as the call lasts.
struct StartTrace {
  static constexpr std::string_view kVerb = "trace";
  static void fields(auto& self, auto& io) { io.fixed(self.trace).count(self.max_bytes); }

  std::uint64_t trace = 0;
  std::uint64_t max_bytes = 0;
};

struct ReadClock {
  struct Reply {
    static void fields(auto& self, auto& io) { io.time(self.now).flag(self.has_begun); }

    TimePoint now;
    bool has_begun = false;  ///< Whether the peer is in that trace.
  };

  static constexpr std::string_view kVerb = "clock";
  static void fields(auto& self, auto& io) { io.fixed(self.trace); }

  std::uint64_t trace = 0;
};

struct StopTrace {
  struct Reply {
    static void fields(auto& self, auto& io) { io.flag(self.has_dropped).time(self.now); }

    bool has_dropped = false;
    TimePoint now;
  };

  static constexpr std::string_view kVerb = "stop";
  static void fields(auto& self, auto& io) { io.fixed(self.trace); }

  std::uint64_t trace = 0;
};

/// It is answered with the oldest records. An empty reply is the last, and ends the trace.
struct TakeRecords {
  static constexpr std::string_view kVerb = "take";
  static void fields(auto& self, auto& io) { io.fixed(self.trace).count(self.max_bytes); }

  std::uint64_t trace = 0;
  std::uint64_t max_bytes = 0;
};

using InspectorRequest =
    std::variant<GetStats, Ping, StartTrace, ReadClock, StopTrace, TakeRecords>;

}  // namespace oxcart::wire
