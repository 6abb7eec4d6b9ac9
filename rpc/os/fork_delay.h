#pragma once

namespace oxcart::rpc {

/// While one exists, a fork waits. It goes around calls into a library that would leave its locks
/// held in the child. A thread may have only one at a time.
class ForkDelay {
 public:
  ForkDelay();
  ForkDelay(const ForkDelay&) = delete;
  ForkDelay& operator=(const ForkDelay&) = delete;
  ~ForkDelay();
};

}  // namespace oxcart::rpc
