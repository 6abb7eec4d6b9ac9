#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "codec/decoder.h"
#include "codec/encoder.h"
#include "inspect/job_trace.h"
#include "oxcart/rpc/recycling.h"
#include "serving/device_stage.h"
#include "serving/function.h"
#include "serving/paused_calls.h"
#include "serving/worker_pool.h"

namespace oxcart {
namespace {

class PlainJob final : public Job {
 public:
  PlainJob(std::shared_ptr<Function> function, std::unique_ptr<rpc::Request> request,
           rpc::TimePoint start)
      : function_(std::move(function)), request_(std::move(request)), start_(start) {}

  ~PlainJob() override {
    if (request_->answered()) return;
    reject({rpc::ErrorKind::kOther, "the server dropped the call without an answer", true});
  }

  // NOLINTNEXTLINE(misc-new-delete-overloads): the sized `delete` is its pair.
  static void* operator new(std::size_t size) { return rpc::take_recycled(size); }
  static void operator delete(void* memory, std::size_t size) { rpc::recycle(memory, size); }

  Function& function() const override { return *function_; }

  bool prepare(WorkerStages& stages) override {
    try {
      if (Recorder& recorder = function_->recorder(); recorder.is_on()) {
        trace_ = {recorder, function_->name(), {}, {JobTrace::call_of(*request_, 1)}};
      }
      // The message goes now, so that its blocks are free again once the handler lets go of them.
      const rpc::Message message = std::move(request_->message());
      arguments_.tree = decode_arguments(message, function_->rules(), SmallArrays::kCopied);
      stage_ = stages.find(function_->options());
      if (stage_) arguments_ = stage_->uploader().start(std::move(arguments_.tree));
      run_ = {function_->meter(), start_, start_ - request_->arrival()};
      trace_.enter(Phase::kHandler);
      return true;
    } catch (...) {
      reject(current_error(false));
      return false;
    }
  }

  Tree take_arguments() override {
    if (std::exchange(are_arguments_taken_, true)) throw std::bad_optional_access();
    return stage_ ? stage_->receive(std::move(arguments_)) : std::move(arguments_.tree);
  }

  Context context() const override { return {{request_->caller()}, {1}}; }
  bool wanted() const override { return request_->wanted(rpc::Clock::now()); }

  void reply(const Tree& result) override {
    const rpc::TimePoint now = rpc::Clock::now();
    run_.finish(now);
    trace_.enter(Phase::kReply);
    try {
      Encoder encoder(function_->max_message_bytes());
      function_->reply(*request_, encoder.encode(result, request_->caller()), now);
      trace_.end();
    } catch (...) {
      reject(current_error(true));
    }
  }

  void fail(const rpc::Error& error) override {
    run_.finish();
    reject(error);
  }

 private:
  void reject(const rpc::Error& error) {
    run_ = {};
    trace_.enter(Phase::kReply, &error);
    function_->reject(*request_, error);
    trace_.end();
  }

  std::shared_ptr<Function> function_;
  std::unique_ptr<rpc::Request> request_;
  rpc::TimePoint start_;
  Meter::HandlerRun run_;
  JobTrace trace_;
  std::shared_ptr<DeviceStage> stage_;
  Transfer arguments_;
  bool are_arguments_taken_ = false;
};

class PlainFunction final : public Function, CallOrder::Queue {
 public:
  using Function::Function;

  void accept(std::unique_ptr<rpc::Request> request) override {
    meter().count_call();
    pool().enqueue([&]() OXCART_REQUIRES(pool_lock) {
      Queued call{{}, pool().place(*request, *this, 0), std::move(request)};
      if (const CallOrder::Sequence* sequence = call.place.get();
          sequence != nullptr && sequence->is_held) {
        held_.add(*sequence, std::move(call));
      } else {
        enter(std::move(call));
      }
    });
  }

  void requeue_resumed() override OXCART_REQUIRES(pool_lock) {
    paused_.release([this](Queued call) {
      pool().assert_locked();
      push(std::move(call));
    });
  }

  std::optional<Rank> ready_rank(rpc::TimePoint /*now*/) const override OXCART_REQUIRES(pool_lock) {
    return heap_.empty() ? std::nullopt : std::optional(heap_.front().ticket.rank());
  }

  std::unique_ptr<Job> take(rpc::TimePoint now) override OXCART_REQUIRES(pool_lock) {
    std::ranges::pop_heap(heap_, goes_later);
    Queued call = std::move(heap_.back());
    heap_.pop_back();
    rpc::Request& request = *call.request;
    if (drop_if_unwanted(request, now)) return nullptr;
    if (paused_.is_for(request)) {
      paused_.add(request.flow(), std::move(call));
      return nullptr;
    }
    call.ticket.redeem();
    return std::make_unique<PlainJob>(shared_from_this(), std::move(call.request), now);
  }

  void drop_unwanted(rpc::TimePoint now) override OXCART_REQUIRES(pool_lock) {
    remove_if([&](const Queued& call) { return drop_if_unwanted(*call.request, now); });
  }

  void fail_all(const rpc::Error& error) override OXCART_REQUIRES(pool_lock) {
    remove_if([&](const Queued& call) {
      reject(*call.request, error);
      return true;
    });
  }

  std::size_t queued() const override OXCART_REQUIRES(pool_lock) {
    return heap_.size() + paused_.size() + held_.size();
  }

 private:
  struct Queued {
    FairShare::Ticket ticket;
    CallOrder::Place place;
    std::unique_ptr<rpc::Request> request;
  };

  static bool goes_later(const Queued& a, const Queued& b) {
    return a.ticket.rank() > b.ticket.rank();
  }

  void release(const CallOrder::Sequence& sequence) override OXCART_REQUIRES(pool_lock) {
    held_.release(sequence, [this](Queued call) {
      pool().assert_locked();
      enter(std::move(call));
    });
  }

  void enter(Queued call) OXCART_REQUIRES(pool_lock) {
    call.ticket = pool().admit(*call.request, 1);
    push(std::move(call));
  }

  void push(Queued call) OXCART_REQUIRES(pool_lock) {
    heap_.push_back(std::move(call));
    std::ranges::push_heap(heap_, goes_later);
  }

  template <typename IsOver>
  void remove_if(const IsOver& is_over) OXCART_REQUIRES(pool_lock) {
    paused_.remove_if(is_over);
    held_.remove_if(is_over);
    if (std::erase_if(heap_, is_over) > 0) std::ranges::make_heap(heap_, goes_later);
  }

  std::vector<Queued> heap_ OXCART_GUARDED_BY(pool_lock);
  PausedCalls<Queued> paused_ OXCART_GUARDED_BY(pool_lock);
  PausedCalls<Queued, CallOrder::Sequence> held_ OXCART_GUARDED_BY(pool_lock);
};

}  // namespace

std::shared_ptr<Function> make_plain_function(Definition definition, const FunctionHost& host) {
  return std::make_shared<PlainFunction>(std::move(definition), host);
}

}  // namespace oxcart
