#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <optional>

#include "serving/plain_function.h"

namespace oxcart {

class GeneratorJob;

/// A function that sends items. Between two, a stream goes back into the queue, so streams take
/// turns, and one whose reader lags holds no worker.
class GeneratorFunction final : public PlainFunction {
 public:
  GeneratorFunction(Definition definition, const FunctionHost& host);
  ~GeneratorFunction() override;

  /// Takes the job, unless the function has stopped.
  void suspend(std::unique_ptr<GeneratorJob>& job);
  void on_stream_ended();
  /// Null until `fail_all`.
  const rpc::Error* stop_error() const {
    return is_stopped_.load() ? &stop_error_.value() : nullptr;
  }

  void requeue_resumed() override OXCART_REQUIRES(pool_lock);
  std::optional<Rank> ready_rank(rpc::TimePoint now) const override OXCART_REQUIRES(pool_lock);
  std::unique_ptr<Job> take(rpc::TimePoint now) override OXCART_REQUIRES(pool_lock);
  void drop_unwanted(rpc::TimePoint now) override OXCART_REQUIRES(pool_lock);
  void fail_all(const rpc::Error& error) override OXCART_REQUIRES(pool_lock);
  bool has_streams() const override OXCART_REQUIRES(pool_lock) { return streams_.load() > 0; }

 private:
  std::unique_ptr<Job> make_job(Arrival&& call, rpc::TimePoint now) override
      OXCART_REQUIRES(pool_lock);
  void make_ready(std::unique_ptr<GeneratorJob> job) OXCART_REQUIRES(pool_lock);
  void wake_stalled(rpc::TimePoint now) OXCART_REQUIRES(pool_lock);

  std::map<Rank, std::unique_ptr<GeneratorJob>> ready_ OXCART_GUARDED_BY(pool_lock);
  std::vector<std::unique_ptr<GeneratorJob>> stalled_
      OXCART_GUARDED_BY(pool_lock);  // By their readers.
  std::atomic<std::size_t> streams_{0};
  std::optional<rpc::Error> stop_error_;  // It is set before `is_stopped_`.
  std::atomic<bool> is_stopped_{false};
};

}  // namespace oxcart
