#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "oxcart/rpc/request.h"

namespace oxcart {

/// Makes a caller's calls to an actor start in the order sent, within a priority. Each method has
/// its own queue, and a batched one has several lanes. So a call is held out of its queue until
/// the caller's earlier calls to other queues and lanes have started. The pool's lock guards this.
class CallOrder {
 public:
  struct Sequence;

  /// The queue of one method.
  class Queue {
   public:
    /// Queues the calls of `sequence`, which it has held until now.
    virtual void release(const Sequence& sequence) = 0;
    /// While later calls wait for some of its own, it must not wait for a batch to fill.
    virtual void set_hurried(bool /*is_hurried*/) {}

   protected:
    ~Queue() = default;
  };

  /// Consecutive calls of one caller to one lane of one queue.
  struct Sequence {
    Queue* queue;
    std::optional<std::uint64_t> lane;  ///< Unknown for a call that has yet to be decoded.
    bool is_held;
  };

  /// A call keeps this until it starts, or never will.
  using Place = std::shared_ptr<Sequence>;

  Place add(const rpc::Request& request, Queue& queue, std::optional<std::uint64_t> lane);
  /// Releases the sequences whose turn has come. It must be called before a queue is destroyed.
  void advance();

 private:
  using Sequences = std::deque<Place>;

  void advance(Sequences& sequences);
  void forget_idle();

  std::map<std::pair<const void*, std::int32_t>, Sequences> callers_;  // By caller and priority.
  std::size_t callers_kept_ = 0;
  std::vector<Sequences*> waiting_;  // Those with more than one sequence.
  std::vector<Queue*> hurried_;
};

}  // namespace oxcart
