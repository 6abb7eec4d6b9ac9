#pragma once

#include <cstdint>
#include <vector>

#include "oxcart/base/fd.h"
#include "oxcart/base/mutex.h"

namespace oxcart::python {

/// Carries numbers from threads that must not wait for the GIL to a Python thread or event loop.
class Mailbox {
 public:
  Mailbox();

  /// Readable while there is something to take.
  int fileno() const { return event_.get(); }
  void post(std::uint64_t ticket);
  /// In the order posted. It never waits.
  std::vector<std::uint64_t> take();

 private:
  const Fd event_;
  Mutex mutex_;
  std::vector<std::uint64_t> tickets_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart::python
