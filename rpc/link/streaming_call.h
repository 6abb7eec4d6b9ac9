#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "link/call_state.h"

namespace oxcart::rpc {

/// The state behind an `ItemReader`, which describes its methods.
class StreamingCall final : public CallState {
 public:
  explicit StreamingCall(Duration timeout) : timeout_(timeout) {}

  /// For the link, under its lock. Returns the callbacks to run once that is released.
  std::vector<Callback> add_item(Message item);
  /// Runs the callbacks that wait, as must follow the end of the call.
  void run_callbacks();

  bool is_ready();
  std::optional<Message> take();
  void wait_until_ready(Interrupt interrupt);
  void on_ready(Callback callback);
  void stop_waiting();
  void discard();

 private:
  /// Gives the next item so long. Returns false, and does not, if there is no need to wait.
  bool set_timeout(Duration timeout);

  const Duration timeout_;
  std::deque<Message> items_ OXCART_GUARDED_BY(mutex_);
  std::uint64_t taken_ OXCART_GUARDED_BY(mutex_) = 0;
  std::uint32_t unreported_ OXCART_GUARDED_BY(mutex_) = 0;  // The cost of items that were taken.
  std::vector<Callback> on_ready_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart::rpc
