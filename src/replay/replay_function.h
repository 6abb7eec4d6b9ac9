#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "replay/replay_table.h"
#include "serving/plain_function.h"

namespace oxcart {

/// A call whose arguments have been read and checked.
struct ReplayCall {
  /// Gives nothing if the call has to wait.
  std::function<std::optional<Tree>()> attempt;
  Duration timeout = Duration::max();
};

/// One method of a served replay. A call that has to wait goes back to this queue and leaves its
/// worker free, so it expires, is cancelled and counts as any queued call does.
class ReplayFunction final : public PlainFunction {
 public:
  using ReadCall = std::function<ReplayCall(Tree arguments, const Function&, const rpc::Request&)>;

  /// `side` is what its calls may have to wait for.
  static Definition define(std::string name, std::shared_ptr<ReplayTable> table,
                           std::optional<ReplayTable::Side> side, ReadCall read);

  ReplayFunction(Definition definition, const FunctionHost& host,
                 std::shared_ptr<ReplayTable> table, std::optional<ReplayTable::Side> side,
                 ReadCall read);
  ~ReplayFunction() override;

  std::optional<Rank> ready_rank(rpc::TimePoint now) const override OXCART_REQUIRES(pool_lock);
  rpc::TimePoint next_due() const override OXCART_REQUIRES(pool_lock);
  std::unique_ptr<Job> take(rpc::TimePoint now) override OXCART_REQUIRES(pool_lock);
  void drop_unwanted(rpc::TimePoint now) override OXCART_REQUIRES(pool_lock);
  void fail_all(const rpc::Error& error) override OXCART_REQUIRES(pool_lock);
  std::size_t queued() const override OXCART_REQUIRES(pool_lock);
  FunctionStats stats() const override;

 private:
  class ReplayJob;
  using Jobs = std::deque<std::unique_ptr<ReplayJob>>;

  std::unique_ptr<Job> make_job(Arrival&& call, rpc::TimePoint now) override
      OXCART_REQUIRES(pool_lock);
  void run(std::unique_ptr<ReplayJob> job);
  Jobs::const_iterator first_ready() const OXCART_REQUIRES(pool_lock);

  const std::shared_ptr<ReplayTable> table_;
  const std::optional<ReplayTable::Side> side_;
  const ReadCall read_;
  Jobs waiting_ OXCART_GUARDED_BY(pool_lock);                      // By priority, and then by age.
  rpc::TimePoint due_ OXCART_GUARDED_BY(pool_lock) = rpc::kNever;  // None of them ends earlier.
  std::optional<rpc::Error> stopped_ OXCART_GUARDED_BY(pool_lock);
};

}  // namespace oxcart
