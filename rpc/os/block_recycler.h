#pragma once

#include <atomic>
#include <cstddef>
#include <memory>

#include "oxcart/rpc/message.h"

namespace oxcart::rpc {

/// Keeps the last large block that was let go of, for the next of its size. The kernel clears fresh
/// memory, which takes as long as receiving into it. Any thread may use it, and release its blocks.
class BlockRecycler : public std::enable_shared_from_this<BlockRecycler> {
 public:
  BlockRecycler() = default;
  BlockRecycler(const BlockRecycler&) = delete;
  BlockRecycler& operator=(const BlockRecycler&) = delete;
  ~BlockRecycler() { clear(); }

  Block allocate(std::size_t size);
  void clear() { exchange(nullptr); }

 private:
  std::unique_ptr<Block> exchange(std::unique_ptr<Block> block) {
    return std::unique_ptr<Block>(spare_.exchange(block.release()));
  }

  std::atomic<Block*> spare_{nullptr};  // No lock, since a forked child releases blocks too.
};

}  // namespace oxcart::rpc
