#include "serving/function_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <mutex>
#include <numeric>
#include <set>
#include <stdexcept>
#include <system_error>
#include <utility>

namespace oxcart {
namespace {

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char c : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t replaced = diagonal + (c == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replaced, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

void FunctionTable::add(const std::vector<std::shared_ptr<Function>>& functions,
                        const std::shared_ptr<WorkerPool>& pool) {
  const Lock lock(mutex_);
  if (stopped_) throw rpc::Error(*stopped_);
  std::set<std::string_view> names;
  for (const auto& function : functions) {
    if (functions_.find(function->name()) != nullptr || !names.insert(function->name()).second) {
      throw std::invalid_argument(
          fmt::format("'{}' is already defined; undefine it first", function->name()));
    }
  }
  std::erase_if(pools_, [](const auto& old) { return old->has_ended(); });
  pools_.push_back(pool);
  try {
    pool->start(functions);
  } catch (const std::system_error& error) {
    const rpc::Error refusal(rpc::ErrorKind::kOther,
                             fmt::format("cannot start a worker thread: {}", error.what()));
    pool->stop(refusal);
    throw rpc::Error(refusal);
  }
  for (const auto& function : functions) functions_.find_or_add(function->name()).second = function;
}

void FunctionTable::remove(std::string_view name) {
  Lock lock(mutex_);
  auto* const found = functions_.find(name);
  if (found == nullptr) throw no_such_function(name);
  wait_for_decoding();
  const std::shared_ptr<Function> function = std::move(found->second);
  functions_.erase(name);
  lock.unlock();
  function->pool().retire(*function);
}

std::shared_ptr<Function> FunctionTable::find(std::string_view name) const {
  const Lock lock(mutex_);
  const auto* found = functions_.find(name);
  return found != nullptr ? found->second : nullptr;
}

std::map<std::string, FunctionStats> FunctionTable::stats() const {
  const Lock lock(mutex_);
  std::map<std::string, FunctionStats> stats = final_stats_;
  for (const auto& [name, function] : functions_) stats.emplace(name, function->stats());
  return stats;
}

void FunctionTable::on_request(std::string_view function, std::unique_ptr<rpc::Request> request) {
  Lock lock(mutex_);
  const auto* found = functions_.find(function);
  if (found == nullptr) return request->fail(stopped_ ? *stopped_ : no_such_function(function));
  Function& receiver = *found->second;
  // Readers that came in together would each find the last place under a `max_queued` free.
  if (!receiver.options().batch || receiver.pool().max_queued()) {
    return receiver.receive(std::move(request));
  }
  const std::shared_lock decoding(decoding_mutex_);
  lock.unlock();
  receiver.receive(std::move(request));
}

void FunctionTable::wait_for_decoding() { const std::scoped_lock all(decoding_mutex_); }

void FunctionTable::on_abandoned(std::size_t count) {
  const Lock lock(mutex_);
  for (const auto& pool : pools_) pool->on_abandoned(count);
}

void FunctionTable::on_resumed() {
  const Lock lock(mutex_);
  for (const auto& pool : pools_) pool->on_resumed();
}

void FunctionTable::on_life_ended(rpc::CallerLife caller) {
  const Lock lock(mutex_);
  for (const auto& pool : pools_) pool->on_departed(caller);
}

void FunctionTable::drain() {
  const Lock lock(mutex_);
  for (const auto& pool : pools_) pool->drain();
}

std::vector<std::shared_ptr<WorkerPool>> FunctionTable::stop(const rpc::Error& error) {
  Lock lock(mutex_);
  wait_for_decoding();
  stopped_ = error;
  const std::map functions(functions_.begin(), functions_.end());
  functions_.clear();
  for (const auto& [name, function] : functions) final_stats_.emplace(name, function->stats());
  std::vector<std::shared_ptr<WorkerPool>> pools = std::exchange(pools_, {});
  lock.unlock();
  for (const auto& pool : pools) pool->stop(error);
  lock.lock();  // Again, now that the queued calls count as errors.
  for (const auto& [name, function] : functions) final_stats_[name] = function->stats();
  lock.unlock();
  return pools;
}

rpc::Error FunctionTable::no_such_function(std::string_view name) const {
  constexpr std::size_t kMostSuggested = 5;
  std::set<std::pair<std::size_t, std::string_view>> nearest;
  for (const auto& [defined, function] : functions_) {
    nearest.emplace(edit_distance(name, defined), defined);
    if (nearest.size() > kMostSuggested) nearest.erase(std::prev(nearest.end()));
  }
  std::string list;
  for (const auto& [distance, defined] : nearest) {
    list += fmt::format("{}'{}'", list.empty() ? "the nearest are " : ", ", defined);
  }
  return {rpc::ErrorKind::kNoSuchFunction, fmt::format("no function '{}' is defined; {}", name,
                                                       list.empty() ? "the peer has none" : list)};
}

}  // namespace oxcart
