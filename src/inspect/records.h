#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/rpc/clock.h"
#include "oxcart/tree/detail/bytes.h"

// What a traced peer writes down. docs/wire-format.md specifies the bytes.

namespace oxcart {

/// A call that the peer made, once it has ended.
struct CallRecord {
  std::uint64_t id = 0;
  rpc::TimePoint start;
  rpc::TimePoint end;
  std::string_view function;
  std::string_view peer;
  std::string_view error;
};

/// A worker has taken a call, or a batch of them.
struct JobRecord {
  struct Call {
    std::uint64_t id = 0;
    rpc::TimePoint arrival;
    std::uint64_t rows = 0;
    std::string_view caller;
  };

  std::uint64_t job = 0;
  rpc::TimePoint time;
  std::string_view function;
  std::string_view closed_by;  ///< Empty unless it is a batch.
  std::vector<Call> calls;
};

enum class Phase : std::uint8_t { kPrepare, kHandler, kReply, kOver };

/// A job has entered a phase.
struct PhaseRecord {
  std::uint64_t job = 0;
  rpc::TimePoint time;
  Phase phase = Phase::kOver;
  std::string_view error;  ///< That ended the phase before.
};

std::string to_bytes(const CallRecord& record);
std::string to_bytes(const JobRecord& record);
std::string to_bytes(const PhaseRecord& record);

struct Records {
  /// The result points into `bytes`. Throws `EncodeError`.
  static Records parse(std::string_view bytes);

  std::vector<CallRecord> calls;
  std::vector<JobRecord> jobs;
  std::vector<PhaseRecord> phases;
};

void put_time(std::string& out, rpc::TimePoint time);
/// It is small enough to add to others without overflow, whatever the bytes are.
rpc::TimePoint take_time(ByteReader& in);

}  // namespace oxcart
