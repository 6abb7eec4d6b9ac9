#pragma once

#include <optional>
#include <string>
#include <utility>

#include "oxcart/rpc/stats.h"

namespace oxcart::rpc {

/// Follows a dialler's attempts. Each tries the address's endpoints in turn, and is reported by the
/// one that came furthest.
class DialProgress {
 public:
  using Step = DialStatus::Step;

  void connect_to(std::string endpoint) { present_ = {Step::kConnect, {}, std::move(endpoint)}; }
  void on_connected() { present_.step = Step::kGreet; }
  void on_linked(std::string peer) {
    furthest_ = {Step::kLinked, {}, present_.endpoint, std::move(peer)};
    conclude();
  }

  /// The present endpoint has failed, at the step that it had come to or at `step`.
  void fail(std::string error) { fail(present_.step, std::move(error)); }
  void fail(Step step, std::string error, std::string peer = {}) {
    if (step < furthest_.step) return;
    furthest_ = {step, std::move(error), present_.endpoint, std::move(peer)};
  }
  /// Ends the attempt.
  void conclude() {
    last_ = std::exchange(furthest_, {});
    present_ = {};
  }

  DialStatus status() const { return last_.value_or(present_); }

 private:
  DialStatus present_;
  DialStatus furthest_;
  std::optional<DialStatus> last_;
};

}  // namespace oxcart::rpc
