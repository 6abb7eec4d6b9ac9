#pragma once

#include <atomic>

namespace oxcart::rpc {

/// One caller's calls to one function, or the items of one streaming call.
class Flow {
 public:
  /// True while the caller cannot take more: its connection is cut, earlier answers are still on
  /// their way, or it has yet to read the items. The work should wait until `Service::on_resumed`.
  bool is_paused() const { return paused_.load(); }

 private:
  friend class IncomingCalls;

  std::atomic<bool> paused_{false};
};

}  // namespace oxcart::rpc
