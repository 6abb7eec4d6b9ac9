#pragma once

#include <memory>
#include <string>
#include <utility>

#include "oxcart/batching/collation.h"
#include "serving/batched_call.h"

namespace oxcart {

/// Notices when plain values keep apart calls that could have shared a batch, and says so once.
class SplitDetector {
 public:
  explicit SplitDetector(std::string function) : function_(std::move(function)) {}

  /// `others_wait` says whether any call was queued when this one arrived.
  void observe(const std::shared_ptr<BatchedCall>& call, Fingerprint print, bool others_wait);
  std::string take_warning() { return std::exchange(warning_, {}); }

 private:
  static constexpr int kSplitsBeforeWarning = 8;

  std::string function_;
  std::weak_ptr<BatchedCall> previous_;
  Fingerprint previous_print_{};
  int splits_ = 0;
  std::string warning_;
};

}  // namespace oxcart
