#include "groups/sample_counter.h"

#include <algorithm>
#include <limits>

namespace oxcart {

wire::Count SampleCounter::answer(const wire::CountSamples& request) {
  constexpr std::int64_t kMostSamples = std::numeric_limits<std::int64_t>::max();
  RoundSamples& samples = rounds_[request.key];
  if (request.round < samples.round) return {kMostSamples};  // That round was full.
  if (request.round > samples.round) samples = {request.round, {}};
  samples.by_rank.resize(members_);
  for (const auto& [rank, count] : request.entries) {
    if (rank >= members_) throw_malformed("samples are counted for a rank that is no member's");
    samples.by_rank[rank] = std::max(samples.by_rank[rank], count);
  }
  std::int64_t total = 0;
  for (const std::int64_t count : samples.by_rank) total += std::min(count, kMostSamples - total);
  return {static_cast<std::uint64_t>(total)};
}

wire::Count SampleCounter::answer(const wire::ReportShare& request) {
  BatchCount& batch = batches_.try_emplace(request.key, members_).first->second;
  return {batch.take(request.header.rank, request.report) ? 1U : 0U};
}

}  // namespace oxcart
