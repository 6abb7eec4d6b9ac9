#include "protocol/budget.h"

#include <algorithm>

#include "protocol/credit.h"

namespace oxcart::rpc {
namespace {

// A part of what is left that is too small to matter.
constexpr std::uint64_t kNegligiblePart = 16;

}  // namespace

void Budget::ask(Caller caller, std::string_view function, const Ask& ask) {
  auto& entry = *functions_.try_emplace(std::string(function)).first;
  entry.second.largest_ask = std::max(entry.second.largest_ask, ask.bytes);
  line_up(entry.second, {caller, ask});
  serve(entry);
  const bool waits = entry.second.places.contains(caller);
  if (waits || left() == 0) recall_all();
  if (waits) commands_.push_back({caller, entry.first});  // It tells the caller that it must wait.
}

void Budget::release(Caller caller, std::string_view function, std::uint64_t bytes) {
  const auto found = functions_.find(function);
  if (found == functions_.end()) return;
  take_back(found->second, caller, bytes);
  serve_all();
}

void Budget::forget(Caller caller) {
  for (auto& [name, function] : functions_) {
    take_back(function, caller, function.granted);
    if (const auto place = function.places.extract(caller)) function.waiters.erase(place.mapped());
  }
  serve_all();
}

std::size_t Budget::waiting() const {
  std::size_t count = 0;
  for (const auto& [name, function] : functions_) {
    count += std::ranges::count_if(function.waiters,
                                   [](const auto& entry) { return entry.second.ask.bytes > 0; });
  }
  return count;
}

// A caller that waits already keeps its time of arrival.
void Budget::line_up(Function& function, Waiter waiter) {
  const auto [entry, is_new] = function.places.try_emplace(waiter.caller);
  Place& place = entry->second;
  if (!is_new) function.waiters.erase(place);
  place = {-std::int64_t{waiter.ask.priority}, function.accounts.contains(waiter.caller),
           is_new ? ++arrivals_ : place.arrival};
  function.waiters.emplace(place, waiter);
}

bool Budget::fits(const Function& function, const Waiter& waiter) const {
  const Ask& ask = waiter.ask;
  if (function.granted == 0) return true;
  const std::uint32_t calls = std::max(ask.min_calls, ask.workers);
  if (calls > 1 && function.granted / calls < function.largest_ask) return true;
  // So a function stops at half of the budget, or at three quarters for callers that hold nothing.
  const std::uint64_t most = function.accounts.contains(waiter.caller) ? left() : 3 * left();
  return function.granted <= (ask.bytes <= left() ? most : left() / kNegligiblePart);
}

// No waiter overtakes the first, or small calls would starve a large one.
void Budget::serve(Functions::value_type& entry) {
  Function& function = entry.second;
  while (!function.waiters.empty()) {
    const Waiter waiter = function.waiters.begin()->second;
    if (!fits(function, waiter)) return;
    function.waiters.erase(function.waiters.begin());
    function.places.erase(waiter.caller);
    grant(entry, waiter);
  }
}

void Budget::serve_all() {
  for (auto& entry : functions_) serve(entry);
  std::erase_if(functions_, [](const auto& entry) { return entry.second.granted == 0; });
}

void Budget::grant(Functions::value_type& entry, const Waiter& waiter) {
  auto& [name, function] = entry;
  std::uint64_t& account = function.accounts[waiter.caller];
  const bool is_recalled = !function.waiters.empty();
  // Doubling spares a caller that keeps many calls in flight a round trip for each.
  const std::uint64_t plenty =
      std::min(std::max(account, kMaxUngrantedBytes), left() / kNegligiblePart);
  const bool is_exact = is_recalled || waiter.ask.min_calls > 1;
  const std::uint64_t bytes = std::max({waiter.ask.bytes, is_exact ? 0 : plenty, std::uint64_t{1}});
  account += bytes;
  function.granted += bytes;
  granted_ += bytes;
  commands_.push_back({waiter.caller, name, bytes});
  if (is_recalled) {
    function.unrecalled.erase(waiter.caller);
    commands_.push_back({waiter.caller, name});
  } else {
    function.unrecalled.insert(waiter.caller);
  }
}

void Budget::take_back(Function& function, Caller caller, std::uint64_t bytes) {
  const auto found = function.accounts.find(caller);
  if (found == function.accounts.end()) return;
  bytes = std::min(bytes, found->second);
  found->second -= bytes;
  function.granted -= bytes;
  granted_ -= bytes;
  if (found->second > 0) return;
  function.accounts.erase(found);
  function.unrecalled.erase(caller);
  if (const auto place = function.places.find(caller); place != function.places.end()) {
    line_up(function, function.waiters.at(place->second));
  }
}

void Budget::recall_all() {
  for (auto& [name, function] : functions_) {
    for (const Caller caller : function.unrecalled) commands_.push_back({caller, name});
    function.unrecalled.clear();
  }
}

}  // namespace oxcart::rpc
