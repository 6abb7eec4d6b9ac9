#include "service.h"

#include <deque>
#include <optional>
#include <vector>

#include "link.h"
#include "oxcart/batching/batch_policy.h"
#include "oxcart/batching/fair_share.h"

namespace oxcart::rpc::simulator {
namespace {

struct QueuedCall {
  std::shared_ptr<FakeRequest> request;
  FairShare::Ticket ticket;
  TimePoint arrival;
};
using Policy = BatchPolicy<QueuedCall>;

struct FakeFunction {
  std::int64_t max_size;
  Duration longest_run;
  Policy policy;
  std::vector<QueuedCall> paused{};
  std::optional<Policy::Batch> running{};
  TimePoint done_at = kNever;
};

// A streaming call that has started. Like a generator, it holds no worker between its items.
struct Producer {
  std::shared_ptr<FakeRequest> request;
  TimePoint next_at;  // `kNever` while its flow is paused.
};

class BatchingService final : public FakeService {
 public:
  BatchingService(World& world, Ledger& ledger) : world_(world), ledger_(ledger) {
    Random& random = world.random;
    define(1, 100us, {});
    define(1, random.pick<Duration>({5ms, 50ms, 300ms}), {});
    define(4, 10ms, random.pick<std::optional<Duration>>({std::nullopt, 1ms, 100ms}));
  }

  void on_request(std::shared_ptr<FakeRequest> request) override {
    const Record& record = *request->record;
    const FairShare::Ticket ticket =
        share_.admit(request->link.get(), record.priority, record.rows);
    push(functions_.at(std::ranges::find(kFunctions, record.function) - kFunctions.begin()),
         {std::move(request), ticket, world_.now});
  }

  void on_effects(const Effects& effects) override {
    has_abandoned_ |= effects.calls_abandoned > 0;
    has_resumed_ |= effects.flows_resumed;
  }

  TimePoint step() override {
    const bool has_abandoned = std::exchange(has_abandoned_, false);
    const bool has_resumed = std::exchange(has_resumed_, false);
    TimePoint next = kNever;
    for (FakeFunction& function : functions_) {
      if (has_abandoned) drop_unwanted(function);
      if (has_resumed) requeue_resumed(function);
      if (world_.now >= function.done_at) finish(function);
      if (!function.running) start(function);
      next = std::min(next, function.running ? function.done_at : function.policy.next_due());
    }
    for (Producer& producer : producers_) {
      if (producer.next_at == kNever && (has_abandoned || has_resumed)) {
        producer.next_at = world_.now;
      }
      produce(producer);
      next = std::min(next, producer.next_at);
    }
    std::erase_if(producers_, [](const Producer& one) { return one.request->is_answered; });
    return next;
  }

 private:
  void define(std::int64_t max_size, Duration longest_run, std::optional<Duration> max_wait) {
    functions_.push_back({max_size, longest_run, Policy({.max_size = max_size}, max_wait)});
  }

  static void push(FakeFunction& function, const QueuedCall& task) {
    const Record& record = *task.request->record;
    const std::uint64_t lane = function.max_size > 1 && record.number % 4 == 0 ? 1 : 0;
    function.policy.add(task, lane, record.rows, task.arrival, {}, task.ticket.rank());
  }

  bool is_over(const QueuedCall& task) const {
    FakeRequest& request = *task.request;
    if (!request.is_answered && (request.abandoned || world_.now >= request.arrival.deadline)) {
      request.link->fail(request, {ErrorKind::kTimeout, "it timed out in the server's queue",
                                   request.record->rows_started > 0});
    }
    return request.is_answered;
  }

  void drop_unwanted(FakeFunction& function) const {
    const auto is_dead = [this](const QueuedCall& task) { return is_over(task); };
    function.policy.remove_if(is_dead);
    std::erase_if(function.paused, is_dead);
  }

  static void requeue_resumed(FakeFunction& function) {
    std::erase_if(function.paused, [&function](const QueuedCall& task) {
      if (task.request->arrival.flow->is_paused()) return false;
      push(function, task);
      return true;
    });
  }

  static bool must_wait(const FakeFunction& function, const FakeRequest& request) {
    const auto shares_flow = [&request](const QueuedCall& other) {
      return other.request->arrival.flow == request.arrival.flow;
    };
    return request.record->rows_started == 0 &&
           (request.arrival.flow->is_paused() || std::ranges::any_of(function.paused, shares_flow));
  }

  void start(FakeFunction& function) {
    function.running = function.policy.take(world_.now, [&](const QueuedCall& task) {
      if (is_over(task)) return true;
      if (!must_wait(function, *task.request)) return false;
      function.paused.push_back(task);
      return true;
    });
    if (!function.running) return;
    std::int64_t rows = 0;
    for (const Policy::Slice& slice : function.running->slices) {
      FakeRequest& request = *slice.task.request;
      require(world_.now < request.arrival.deadline, "call {} started after it had expired",
              request.record->number);
      slice.task.ticket.redeem();
      ledger_.on_start(*request.record, slice.offset, slice.rows, function.max_size > 1);
      rows += slice.rows;
    }
    require(rows >= 1 && rows <= function.max_size, "a batch has {} rows", rows);
    function.done_at = world_.now + world_.random.up_to(function.longest_run);
  }

  static void answer(FakeRequest& request) {
    const Record& record = *request.record;
    if (!record.raises) return request.link->reply(request);
    request.link->fail(request, Error::remote("Oops", "raised", std::to_string(record.number)));
  }

  void produce(Producer& producer) {
    FakeRequest& request = *producer.request;
    const Record& record = *request.record;
    while (world_.now >= producer.next_at) {
      producer.next_at = kNever;
      if (request.abandoned) {
        return request.link->fail(request, {ErrorKind::kCancelled, "it was closed", true});
      }
      if (record.items_sent == record.items.size()) return answer(request);
      if (request.arrival.items->is_paused()) return;
      request.link->send_item(request);
      producer.next_at = world_.now + world_.random.up_to(record.item_pause);
    }
  }

  void finish(FakeFunction& function) {
    for (const Policy::Slice& slice : function.running.value().slices) {
      FakeRequest& request = *slice.task.request;
      const Record& record = *request.record;
      if (request.is_answered) continue;
      const bool is_last = slice.offset + slice.rows == record.rows;
      if (record.mode == CallMode::kStream) {
        if (is_last) producers_.push_back({slice.task.request, world_.now});
      } else if (is_last || record.raises) {
        answer(request);
      }
    }
    function.running.reset();
    function.done_at = kNever;
  }

  World& world_;
  Ledger& ledger_;
  FairShare share_;
  std::deque<FakeFunction> functions_;  // In the order of `kFunctions`.
  std::vector<Producer> producers_;
  bool has_abandoned_ = false;
  bool has_resumed_ = false;
};

}  // namespace

std::unique_ptr<FakeService> FakeService::make(World& world, Ledger& ledger) {
  return std::make_unique<BatchingService>(world, ledger);
}

}  // namespace oxcart::rpc::simulator
