#pragma once

#include <c10/core/Storage.h>

#include <cstddef>
#include <memory>

namespace oxcart {

/// Memory for batches. A large buffer comes back when its last reference dies, and is used again:
/// faulting in fresh pages costs several times what filling them does. Any thread may use it.
class BufferPool {
 public:
  BufferPool();
  c10::Storage allocate(std::size_t nbytes);

 private:
  struct Shelf;
  struct Loan;
  std::shared_ptr<Shelf> shelf_;
};

}  // namespace oxcart
