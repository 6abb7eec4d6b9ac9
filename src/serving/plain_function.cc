#include "serving/plain_function.h"

#include <algorithm>
#include <utility>

#include "serving/plain_job.h"
#include "serving/worker_pool.h"

namespace oxcart {

void PlainFunction::accept(Arrival call) {
  pool().enqueue([&]() OXCART_REQUIRES(pool_lock) {
    if (call.place) {
      call.place->lane = 0;
    } else {
      call.place = pool().place(*call.request, *this, 0);
    }
    if (const CallOrder::Sequence* sequence = call.place.get();
        sequence != nullptr && sequence->is_held) {
      held_.add(*sequence, std::move(call));
    } else {
      enter(std::move(call));
    }
  });
}

void PlainFunction::release(const CallOrder::Sequence& sequence) {
  held_.release(sequence, [this](Arrival call) {
    pool().assert_locked();
    enter(std::move(call));
  });
}

void PlainFunction::enter(Arrival&& call) {
  FairShare::Ticket ticket = pool().admit(*call.request, 1);
  push({std::move(ticket), std::move(call)});
}

void PlainFunction::push(Queued&& queued) {
  if (in_order_.empty() || goes_later(queued, in_order_.back())) {
    return in_order_.push_back(std::move(queued));
  }
  heap_.push_back(std::move(queued));
  std::ranges::push_heap(heap_, goes_later);
}

PlainFunction::Queued PlainFunction::pop() {
  const bool is_from_heap = is_heap_first();
  if (is_from_heap) std::ranges::pop_heap(heap_, goes_later);
  Queued first = std::move(is_from_heap ? heap_.back() : in_order_.front());
  is_from_heap ? heap_.pop_back() : in_order_.pop_front();
  return first;
}

void PlainFunction::requeue_resumed() {
  paused_.release([this](Queued queued) {
    pool().assert_locked();
    push(std::move(queued));
  });
}

std::unique_ptr<Job> PlainFunction::take(rpc::TimePoint now) {
  Queued queued = pop();
  rpc::Request& request = *queued.call.request;
  if (drop_if_unwanted(request, now)) return nullptr;
  if (paused_.is_for(request)) {
    paused_.add(request.flow(), std::move(queued));
    return nullptr;
  }
  queued.ticket.redeem();
  return make_job(std::move(queued.call), now);
}

std::unique_ptr<Job> PlainFunction::make_job(Arrival&& call, rpc::TimePoint now) {
  return std::make_unique<PlainJob>(shared_from_this(), std::move(call), now);
}

template <typename IsOver>
void PlainFunction::remove_if(const IsOver& is_over) {
  const auto leaves = [&](const Queued& queued) { return is_over(queued.call); };
  paused_.remove_if(leaves);
  held_.remove_if(is_over);
  std::erase_if(in_order_, leaves);
  if (std::erase_if(heap_, leaves) > 0) std::ranges::make_heap(heap_, goes_later);
}

void PlainFunction::drop_unwanted(rpc::TimePoint now) {
  remove_if([&](const Arrival& call) { return drop_if_unwanted(*call.request, now); });
}

void PlainFunction::fail_all(const rpc::Error& error) {
  remove_if([&](const Arrival& call) {
    reject(*call.request, error);
    return true;
  });
}

}  // namespace oxcart
