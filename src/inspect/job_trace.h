#pragma once

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "inspect/recorder.h"
#include "oxcart/rpc/request.h"

namespace oxcart {

/// Takes a job through its phases in a trace. It does nothing unless it was given a recorder.
class JobTrace {
 public:
  /// `queued_at` is the call's arrival or, for a stream, the end of its last job.
  static JobRecord::TakenCall call_of(const rpc::Request& request, rpc::TimePoint queued_at,
                                      std::int64_t rows) {
    return {request.id(), queued_at, static_cast<std::uint64_t>(rows), request.caller()};
  }

  JobTrace() = default;
  /// `recorder` must outlive it. `closed_by` is empty unless the job is a batch.
  JobTrace(Recorder& recorder, std::string_view function, std::string_view closed_by,
           std::vector<JobRecord::TakenCall> calls)
      : recorder_(&recorder),
        job_(recorder.add_job({0, {}, function, closed_by, std::move(calls)})) {}
  JobTrace(JobTrace&& other) noexcept { *this = std::move(other); }
  JobTrace& operator=(JobTrace&& other) noexcept {
    std::swap(recorder_, other.recorder_);
    std::swap(job_, other.job_);
    return *this;
  }
  ~JobTrace() { end(); }

  /// `error` is what ended the phase before.
  void enter(Phase phase, const rpc::Error* error = nullptr) {
    if (recorder_ != nullptr) recorder_->add_phase(job_, phase, error);
  }
  void end(const rpc::Error* error = nullptr) {
    enter(Phase::kOver, error);
    recorder_ = nullptr;
  }

 private:
  Recorder* recorder_ = nullptr;
  std::uint64_t job_ = 0;
};

}  // namespace oxcart
