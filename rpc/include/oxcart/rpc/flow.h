#pragma once

#include <atomic>

namespace oxcart::rpc {

/// One caller's calls to one function.
class Flow {
 public:
  /// True while the caller cannot take more answers, because its connection is cut or earlier ones
  /// are still on their way. Its calls should wait until `Service::on_resumed`.
  bool is_paused() const { return paused_.load(); }

 private:
  friend class IncomingCalls;

  std::atomic<bool> paused_{false};
};

}  // namespace oxcart::rpc
