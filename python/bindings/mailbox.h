#pragma once

#include <cstdint>
#include <mutex>
#include <vector>

namespace oxcart::python {

/// Carries numbers from threads that must not wait for the GIL to a Python thread or event loop.
class Mailbox {
 public:
  Mailbox();
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox();

  /// Readable while there is something to take.
  int fileno() const { return bell_; }
  void post(std::uint64_t ticket);
  /// In the order posted. It never waits.
  std::vector<std::uint64_t> take();

 private:
  const int bell_;
  std::mutex mutex_;
  std::vector<std::uint64_t> tickets_;
};

}  // namespace oxcart::python
