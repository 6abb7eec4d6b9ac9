#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "groups/agreement/messages.h"
#include "groups/batch_count.h"

namespace oxcart {

/// Counts the samples of a group's accumulators during one epoch, and so tells their members when
/// a batch is full. It lives on the coordinator, which need not have an accumulator yet.
class SampleCounter {
 public:
  explicit SampleCounter(std::size_t members) : members_(members) {}

  /// Throws `EncodeError` for a rank that is no member's.
  wire::Count answer(const wire::CountSamples& request);
  /// The sender's rank must be a member's.
  wire::Count answer(const wire::ReportShare& request);

 private:
  struct RoundSamples {
    std::uint64_t round = 0;
    std::vector<std::int64_t> by_rank;
  };

  const std::size_t members_;
  // By the accumulator's key. The first is for an epoch that is not extended.
  std::map<std::string, RoundSamples> rounds_;
  std::map<std::string, BatchCount> batches_;
};

}  // namespace oxcart
