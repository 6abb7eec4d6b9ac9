#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>

#include "codec/encoder.h"
#include "oxcart/base/mutex.h"
#include "oxcart/batching/extents.h"
#include "oxcart/batching/splitter.h"
#include "oxcart/rpc/request.h"
#include "serving/binder.h"
#include "serving/call_order.h"
#include "serving/function.h"

namespace oxcart {

/// A call to a batched function. A large one is spread over several batches, which may run at
/// once, so any thread may answer it.
class BatchedCall {
 public:
  /// Its place in its function's queue.
  struct QueueState {
    FairShare::Ticket ticket;
    std::uint64_t lane = 0;
    Extents extents;
    bool is_taken = false;   ///< A batch has taken some of its rows.
    CallOrder::Place place;  ///< It is kept until batches have taken them all.
  };

  /// It takes the call's request and turn. `arguments` may point into the request's message.
  BatchedCall(Arrival& call, Tree arguments, std::shared_ptr<const Binding> binding,
              std::int64_t rows)
      : request_(std::move(call.request)),
        arguments_(std::move(arguments)),
        binding_(std::move(binding)),
        rows_(rows),
        turn_(std::move(call.turn)),
        state_(turn_ ? &turn_.rows() : nullptr) {}

  const Tree& arguments() const { return arguments_; }
  std::span<const LeafRule> rules() const { return binding_->rules; }
  const rpc::Request& request() const { return *request_; }
  std::int64_t rows() const { return rows_; }
  QueueState& queue_state() OXCART_REQUIRES(pool_lock) { return queue_state_; }
  /// Null unless it is in a session, or is a stream that has been given its slot.
  StateRows* state() const { return state_; }
  void set_state(StateRows& state) { state_ = &state; }
  /// Its arrival or, for a stream, the end of its last job.
  rpc::TimePoint queued_at() const { return queued_at_; }
  void set_queued_at(rpc::TimePoint now) { queued_at_ = now; }

  /// Whether it needs no more work. If that is because the caller gave up, this answers it.
  bool is_over(Function& function, rpc::TimePoint now);
  /// Whether it has yet to be answered, and is still wanted.
  bool is_awaited(rpc::TimePoint now);
  void mark_started();
  /// Whether the start function of a `Steps` has had the call, which `on_close` then gets too.
  void set_given_to_start(bool is_given) { is_given_to_start_ = is_given; }
  bool is_given_to_start() const { return is_given_to_start_.load(); }

  /// Takes the result for `rows` of its rows from `offset` on, and replies once it has them all.
  /// Returns false if that has failed it.
  bool deliver(Function& function, const Share& share, std::int64_t offset, std::int64_t rows,
               Encoder& encoder, rpc::TimePoint now);
  /// For a stream: sends an item, and then ends if it `is_last`. Returns false as `deliver` does.
  bool deliver_item(Function& function, const Share& share, bool is_last, Encoder& encoder,
                    rpc::TimePoint now);
  void fail(Function& function, const rpc::Error& error);
  /// See `SessionTurn::spoil`.
  void spoil_session();

 private:
  bool fail_if_dealt_one(Function& function, const Share& share);
  void reply_to_part(Function& function, const Share& share, std::int64_t offset, std::int64_t rows,
                     Encoder& encoder) OXCART_REQUIRES(mutex_);

  const std::unique_ptr<rpc::Request> request_;
  const Tree arguments_;
  const std::shared_ptr<const Binding> binding_;
  const std::int64_t rows_;
  SessionTurn turn_;  // `mutex_` guards its outcome.
  StateRows* state_;
  rpc::TimePoint queued_at_ = request_->arrival();
  std::atomic<bool> is_given_to_start_{false};
  QueueState queue_state_ OXCART_GUARDED_BY(pool_lock);

  Mutex mutex_;  // It is held to answer the request, too.
  bool started_ OXCART_GUARDED_BY(mutex_) = false;
  std::map<std::int64_t, Share> parts_ OXCART_GUARDED_BY(mutex_);  // By offset.
  std::int64_t rows_delivered_ OXCART_GUARDED_BY(mutex_) = 0;
};

}  // namespace oxcart
