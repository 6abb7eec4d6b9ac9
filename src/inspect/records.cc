#include "inspect/records.h"

#include <cstddef>

#include "runtime/service_messages.h"

namespace oxcart {
namespace {

enum class RecordKind : std::uint8_t { kCall = 1, kJob = 2, kPhase = 3 };

constexpr std::size_t kLongestError = 200;

// A record's fields are inside a string, so that a reader can pass over those that it does not
// know.
struct FramedRecord {
  static void fields(auto& self, auto& io) { io.fixed(self.kind).string(self.bytes); }

  RecordKind kind;
  std::string_view bytes;
};

template <typename Record>
std::string framed(RecordKind kind, const Record& record) {
  return wire::write(FramedRecord{kind, wire::write(record).body}).body;
}

}  // namespace

std::string to_bytes(CallRecord record) {
  record.error = record.error.substr(0, kLongestError);
  return framed(RecordKind::kCall, record);
}

std::string to_bytes(const JobRecord& record) { return framed(RecordKind::kJob, record); }

std::string to_bytes(PhaseRecord record) {
  record.error = record.error.substr(0, kLongestError);
  return framed(RecordKind::kPhase, record);
}

// Later versions may add kinds, phases and fields, which are passed over.
Records Records::parse(std::string_view bytes) {
  std::vector<FramedRecord> frames;
  wire::Reader({{}, bytes, {}}).until_end(frames);
  Records records;
  for (const FramedRecord& frame : frames) {
    const rpc::Payload fields{{}, frame.bytes, {}};
    if (frame.kind == RecordKind::kCall) {
      records.calls.push_back(wire::read<CallRecord>(fields));
    } else if (frame.kind == RecordKind::kJob) {
      records.jobs.push_back(wire::read<JobRecord>(fields));
    } else if (frame.kind == RecordKind::kPhase) {
      const auto record = wire::read<PhaseRecord>(fields);
      if (record.phase <= Phase::kOver) records.phases.push_back(record);
    }
  }
  return records;
}

}  // namespace oxcart
