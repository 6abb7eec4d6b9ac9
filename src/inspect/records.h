#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/rpc/clock.h"

// The records that a traced peer keeps. docs/wire-format.md specifies the bytes.

namespace oxcart {

/// A call that the peer made, once it has ended.
struct CallRecord {
  static void fields(auto& self, auto& io) {
    io.fixed(self.id).time(self.start).time(self.end);
    io.string(self.function).string(self.peer).string(self.error);
  }

  std::uint64_t id = 0;
  TimePoint start;
  TimePoint end;
  std::string_view function;
  std::string_view peer;
  std::string_view error;
};

/// A worker has taken a call, or a batch of them.
struct JobRecord {
  struct TakenCall {
    static void fields(auto& self, auto& io) {
      io.fixed(self.id).time(self.arrival).count(self.rows).string(self.caller);
    }

    std::uint64_t id = 0;
    TimePoint arrival;
    std::uint64_t rows = 0;
    std::string_view caller;
  };

  static void fields(auto& self, auto& io) {
    io.count(self.job).time(self.time).string(self.function).string(self.closed_by);
    io.list(self.calls);
  }

  std::uint64_t job = 0;
  TimePoint time;
  std::string_view function;
  std::string_view closed_by;  ///< Empty unless it is a batch.
  std::vector<TakenCall> calls;
};

enum class Phase : std::uint8_t { kPrepare, kHandler, kReply, kOver };

/// A job has entered a phase.
struct PhaseRecord {
  static void fields(auto& self, auto& io) {
    io.count(self.job).time(self.time).fixed(self.phase).string(self.error);
  }

  std::uint64_t job = 0;
  TimePoint time;
  Phase phase = Phase::kOver;
  std::string_view error;  ///< What ended the phase before, if that failed.
};

std::string to_bytes(CallRecord record);
std::string to_bytes(const JobRecord& record);
std::string to_bytes(PhaseRecord record);

struct Records {
  /// The result points into `bytes`. Throws `EncodeError`.
  static Records parse(std::string_view bytes);

  std::vector<CallRecord> calls;
  std::vector<JobRecord> jobs;
  std::vector<PhaseRecord> phases;
};

}  // namespace oxcart
