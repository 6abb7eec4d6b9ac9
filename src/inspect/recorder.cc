#include "inspect/recorder.h"

#include <algorithm>
#include <new>
#include <utility>

namespace oxcart {
namespace {

constexpr std::size_t kPageBytes = 4096;

std::string summary_of(const rpc::Error* error) {
  if (error == nullptr) return {};
  return error->type_name().empty() ? error->what() : error->type_name() + ": " + error->what();
}

}  // namespace

void Recorder::start(std::size_t max_bytes) {
  const Lock lock(mutex_);
  pages_.clear();
  bytes_ = 0;
  max_bytes_ = std::max(max_bytes, kPageBytes);
  has_dropped_ = false;
  is_on_ = true;
}

bool Recorder::stop() {
  const Lock lock(mutex_);
  is_on_ = false;
  return has_dropped_;
}

std::string Recorder::take(std::size_t bytes) {
  const Lock lock(mutex_);
  std::string taken;
  while (!pages_.empty() && (taken.empty() || taken.size() + pages_.front().size() <= bytes)) {
    taken += pages_.front();
    bytes_ -= pages_.front().capacity();
    pages_.pop_front();
  }
  return taken;
}

void Recorder::clear() {
  const Lock lock(mutex_);
  is_on_ = false;
  pages_ = {};
  bytes_ = 0;
}

// A trace is not worth failing a call for.
template <typename Encode>
void Recorder::add(const Encode& encode) {
  try {
    append(encode());
  } catch (const std::bad_alloc&) {
    const Lock lock(mutex_);
    has_dropped_ = true;
  }
}

std::uint64_t Recorder::add_job(JobRecord job) {
  job.job = ++last_job_;
  job.time = Clock::now();
  add([&] { return to_bytes(job); });
  return job.job;
}

void Recorder::add_phase(std::uint64_t job, Phase phase, const rpc::Error* error) {
  add([&] { return to_bytes(PhaseRecord{job, Clock::now(), phase, summary_of(error)}); });
}

void Recorder::on_ended(const rpc::EndedCall& call) {
  add([&] {
    return to_bytes(CallRecord{call.id, call.start, Clock::now(), call.function, call.peer,
                               summary_of(call.error)});
  });
}

void Recorder::append(std::string_view record) {
  const Lock lock(mutex_);
  if (!is_on()) return;
  if (pages_.empty() || pages_.back().size() + record.size() > kPageBytes) {
    std::string page;
    page.reserve(std::max(kPageBytes, record.size()));
    bytes_ += pages_.emplace_back(std::move(page)).capacity();
  }
  pages_.back() += record;
  while (bytes_ > max_bytes_) {
    bytes_ -= pages_.front().capacity();
    pages_.pop_front();
    has_dropped_ = true;
  }
}

}  // namespace oxcart
