#include "inspect/timeline.h"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_map>
#include <utility>
#include <vector>

#include "inspect/records.h"
#include "inspect/text.h"
#include "inspect/trace_file.h"

namespace oxcart {
namespace {

using SliceId = TraceFile::SliceId;
using Phases = std::vector<PhaseRecord>;

std::string call_argument(std::uint64_t id) { return fmt::format(R"("call":"{:016x}")", id); }

std::string error_argument(std::string_view error) {
  return error.empty() ? "" : R"(,"error":)" + as_json(error);
}

std::string job_arguments(const JobRecord& job) {
  std::uint64_t rows = 0;
  for (const JobRecord::TakenCall& call : job.calls) rows += call.rows;
  std::string text = R"("function":)" + as_json(job.function);
  if (job.closed_by.empty()) return text;
  return text + fmt::format(R"(,"calls":{},"rows":{},"closed_by":{})", job.calls.size(), rows,
                            as_json(job.closed_by));
}

std::string_view name_of(Phase phase, const JobRecord& job) {
  if (phase == Phase::kPrepare) return job.closed_by.empty() ? "decode" : "batch";
  return phase == Phase::kHandler ? "handler" : "reply";
}

class Timeline {
 public:
  void add(const Recording& recording) {
    const Records records = Records::parse(recording.records);
    file_.add_process(recording.peer + (recording.has_dropped ? " (oldest calls dropped)" : ""),
                      recording.clock_ahead);
    std::unordered_map<std::uint64_t, Phases> phases;
    for (const PhaseRecord& phase : records.phases) phases[phase.job].push_back(phase);
    for (const JobRecord& job : records.jobs) add_job(job, phases[job.job], recording.end);
    for (const CallRecord& call : records.calls) add_call(call);
  }

  std::string finish() && {
    for (const auto& [call, queue] : queues_) {
      if (const auto found = calls_.find(call); found != calls_.end()) {
        file_.add_arrow(found->second.call, queue);
      }
    }
    for (const auto& [call, ends] : calls_) {
      if (const auto found = replies_.find(call); found != replies_.end()) {
        file_.add_arrow(found->second, ends.result);
      }
    }
    return std::move(file_).json();
  }

 private:
  struct CallerSlices {
    SliceId call;
    SliceId result;
  };

  void add_call(const CallRecord& call) {
    const std::string arguments =
        fmt::format(R"({},"function":{},"to":{}{})", call_argument(call.id), as_json(call.function),
                    as_json(call.peer), error_argument(call.error));
    const TimePoint last_moment = std::max(call.start, call.end) + TraceFile::kShortest;
    file_.begin_group("call", call.function);
    calls_[call.id] = {
        file_.add_slice("call", call.start, last_moment + TraceFile::kShortest, arguments),
        file_.add_slice("result", last_moment, last_moment, call_argument(call.id))};
  }

  // A phase that has no next was still going on at the `end` of the recording.
  void add_job(const JobRecord& job, const Phases& phases, TimePoint end) {
    const std::string arguments = job_arguments(job);
    file_.begin_group("run", job.function);
    std::vector<SliceId> steps;
    PhaseRecord present{job.job, job.time, Phase::kPrepare, {}};
    for (auto next = phases.begin(); present.phase != Phase::kOver;) {
      const bool is_unfinished = next == phases.end();
      PhaseRecord following = is_unfinished ? PhaseRecord{job.job, end, Phase::kOver, {}} : *next++;
      following.time = std::max(following.time, present.time + TraceFile::kShortest);
      steps.push_back(file_.add_slice(name_of(present.phase, job), present.time, following.time,
                                      arguments + error_argument(following.error) +
                                          (is_unfinished ? R"(,"unfinished":true)" : "")));
      if (present.phase == Phase::kReply) {
        for (const JobRecord::TakenCall& call : job.calls) replies_[call.id] = steps.back();
      }
      present = following;
    }
    for (std::size_t i = 1; i < steps.size(); ++i) file_.add_arrow(steps[i - 1], steps[i]);
    for (const JobRecord::TakenCall& call : job.calls)
      file_.add_arrow(add_wait(job, call), steps[0]);
  }

  SliceId add_wait(const JobRecord& job, const JobRecord::TakenCall& call) {
    file_.begin_group("queue", job.function);
    const SliceId wait = file_.add_slice(
        "queue", call.arrival, job.time,
        fmt::format(R"({},"function":{},"from":{},"rows":{})", call_argument(call.id),
                    as_json(job.function), as_json(call.caller), call.rows));
    queues_.emplace_back(call.id, wait);
    return wait;
  }

  TraceFile file_;
  // By the id of a call. One that is split or retried waits, and is replied to, more than once.
  std::unordered_map<std::uint64_t, CallerSlices> calls_;
  std::vector<std::pair<std::uint64_t, SliceId>> queues_;
  std::unordered_map<std::uint64_t, SliceId> replies_;  // The last reply to each.
};

}  // namespace

std::string to_trace_json(std::span<const Recording> recordings) {
  Timeline timeline;
  for (const Recording& recording : recordings) timeline.add(recording);
  return std::move(timeline).finish();
}

}  // namespace oxcart
