#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "oxcart/rpc/recycling.h"
#include "serving/function.h"
#include "serving/paused_calls.h"

namespace oxcart {

/// A function whose calls run one by one.
class PlainFunction : public Function {
 public:
  using Function::Function;

  void accept(Arrival call) final;

  void requeue_resumed() override OXCART_REQUIRES(pool_lock);
  std::optional<Rank> ready_rank(rpc::TimePoint /*now*/) const override OXCART_REQUIRES(pool_lock) {
    if (is_heap_first()) return heap_.front().ticket.rank();
    return in_order_.empty() ? std::nullopt : std::optional(in_order_.front().ticket.rank());
  }
  std::unique_ptr<Job> take(rpc::TimePoint now) override OXCART_REQUIRES(pool_lock);
  void drop_unwanted(rpc::TimePoint now) override OXCART_REQUIRES(pool_lock);
  void fail_all(const rpc::Error& error) override OXCART_REQUIRES(pool_lock);
  std::size_t queued() const override OXCART_REQUIRES(pool_lock) {
    return in_order_.size() + heap_.size() + paused_.size() + held_.size();
  }

 protected:
  virtual std::unique_ptr<Job> make_job(Arrival&& call, rpc::TimePoint now)
      OXCART_REQUIRES(pool_lock);

 private:
  struct Queued {
    FairShare::Ticket ticket;
    Arrival call;
  };

  static bool goes_later(const Queued& a, const Queued& b) {
    return a.ticket.rank() > b.ticket.rank();
  }

  bool is_heap_first() const OXCART_REQUIRES(pool_lock) {
    return !heap_.empty() && (in_order_.empty() || goes_later(in_order_.front(), heap_.front()));
  }
  Queued pop() OXCART_REQUIRES(pool_lock);
  void release(const CallOrder::Sequence& sequence) final OXCART_REQUIRES(pool_lock);
  void enter(Arrival&& call) OXCART_REQUIRES(pool_lock);
  void push(Queued&& queued) OXCART_REQUIRES(pool_lock);
  template <typename IsOver>
  void remove_if(const IsOver& is_over) OXCART_REQUIRES(pool_lock);

  // Most calls rank after all that wait. Only the others pay for a heap.
  std::deque<Queued, rpc::Recycling<Queued>> in_order_ OXCART_GUARDED_BY(pool_lock);
  std::vector<Queued> heap_ OXCART_GUARDED_BY(pool_lock);
  PausedCalls<Queued> paused_ OXCART_GUARDED_BY(pool_lock);
  PausedCalls<Arrival, CallOrder::Sequence> held_ OXCART_GUARDED_BY(pool_lock);
};

}  // namespace oxcart
