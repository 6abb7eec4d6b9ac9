#include "inspect/records.h"

#include <algorithm>
#include <chrono>

namespace oxcart {
namespace {

using std::chrono::nanoseconds;

enum class Kind : std::uint8_t { kCall = 1, kJob = 2, kPhase = 3 };

constexpr std::size_t kLongestError = 200;

std::string framed(Kind kind, std::string_view fields) {
  std::string out;
  put(out, kind);
  put_string(out, fields);
  return out;
}

JobRecord take_job(ByteReader& in) {
  JobRecord job{in.take_count(), take_time(in), in.take_string(), in.take_string(), {}};
  for (std::uint64_t left = in.take_length(); left > 0; --left) {
    job.calls.push_back(
        {in.take<std::uint64_t>(), take_time(in), in.take_count(), in.take_string()});
  }
  return job;
}

}  // namespace

void put_time(std::string& out, rpc::TimePoint time) {
  put(out, std::int64_t{nanoseconds(time.time_since_epoch()).count()});
}

rpc::TimePoint take_time(ByteReader& in) {
  constexpr std::int64_t kLatest = std::int64_t{1} << 60;
  return rpc::TimePoint(nanoseconds(std::clamp(in.take<std::int64_t>(), -kLatest, kLatest)));
}

std::string to_bytes(const CallRecord& record) {
  std::string out;
  put(out, record.id);
  put_time(out, record.start);
  put_time(out, record.end);
  put_string(out, record.function);
  put_string(out, record.peer);
  put_string(out, record.error.substr(0, kLongestError));
  return framed(Kind::kCall, out);
}

std::string to_bytes(const JobRecord& record) {
  std::string out;
  put_count(out, record.job);
  put_time(out, record.time);
  put_string(out, record.function);
  put_string(out, record.closed_by);
  put_count(out, record.calls.size());
  for (const JobRecord::Call& call : record.calls) {
    put(out, call.id);
    put_time(out, call.arrival);
    put_count(out, call.rows);
    put_string(out, call.caller);
  }
  return framed(Kind::kJob, out);
}

std::string to_bytes(const PhaseRecord& record) {
  std::string out;
  put_count(out, record.job);
  put_time(out, record.time);
  put(out, record.phase);
  put_string(out, record.error.substr(0, kLongestError));
  return framed(Kind::kPhase, out);
}

// Later versions may add kinds, phases and fields, which are passed over.
Records Records::parse(std::string_view bytes) {
  Records records;
  for (ByteReader all(bytes); all.left() > 0;) {
    const auto kind = all.take<Kind>();
    ByteReader in(all.take_string());
    if (kind == Kind::kCall) {
      records.calls.push_back({in.take<std::uint64_t>(), take_time(in), take_time(in),
                               in.take_string(), in.take_string(), in.take_string()});
    } else if (kind == Kind::kJob) {
      records.jobs.push_back(take_job(in));
    } else if (kind == Kind::kPhase) {
      const PhaseRecord record{in.take_count(), take_time(in), in.take<Phase>(), in.take_string()};
      if (record.phase <= Phase::kOver) records.phases.push_back(record);
    }
  }
  return records;
}

}  // namespace oxcart
