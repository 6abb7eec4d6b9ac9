#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace oxcart::rpc {

/// Shares out a server's `max_total_queued_bytes` among its callers, function by function. It has
/// no I/O, threads or clock.
///
/// A caller keeps what it is granted, so calls cost nothing here while there is plenty. When an ask
/// has to wait, all grants are recalled, and come back as their calls are answered. A function
/// never takes all that is left, so one that is stuck leaves room for the others, and a caller that
/// holds nothing may take more than one that does.
class Budget {
 public:
  /// One stream of one link.
  struct Caller {
    auto operator<=>(const Caller&) const = default;

    void* link = nullptr;
    std::uint64_t stream = 0;
  };

  struct Ask {
    std::uint64_t bytes = 0;  ///< For one call. Zero if none waits any longer.
    std::int32_t priority = 0;
    std::uint32_t min_calls = 1;  ///< The function may always hold this many of its largest calls.
    std::uint32_t workers = 1;    ///< It may always hold as many as this, too.
  };

  /// What a caller is to be told.
  struct Command {
    Caller caller;
    std::string function;
    std::uint64_t bytes = 0;  ///< Of a grant. Zero for a recall.
  };

  explicit Budget(std::uint64_t total) : total_(total) {}

  /// It takes the place of that caller's earlier ask for the function.
  void ask(Caller caller, std::string_view function, const Ask& ask);
  void release(Caller caller, std::string_view function, std::uint64_t bytes);
  void forget(Caller caller);

  /// They must reach each caller in this order.
  std::vector<Command> take_commands() { return std::exchange(commands_, {}); }
  std::uint64_t granted() const { return granted_; }
  /// The asks that wait on behalf of a call.
  std::size_t waiting() const;

 private:
  struct Waiter {
    Caller caller;
    Ask ask;
  };

  /// The lowest is served first.
  struct Place {
    auto operator<=>(const Place&) const = default;

    std::int64_t falling_priority;
    bool holds_some;
    std::uint64_t arrival;
  };

  struct Function {
    std::uint64_t granted = 0;
    std::uint64_t largest_ask = 0;
    std::map<Caller, std::uint64_t> accounts;  // The bytes of those that hold some.
    std::set<Caller> unrecalled;               // Among those.
    std::map<Place, Waiter> waiters;
    std::map<Caller, Place> places;  // Of the waiters.
  };
  using Functions = std::map<std::string, Function, std::less<>>;

  std::uint64_t left() const { return total_ > granted_ ? total_ - granted_ : 0; }
  void line_up(Function& function, Waiter waiter);
  bool fits(const Function& function, const Waiter& waiter) const;
  void serve(Functions::value_type& entry);
  void serve_all();
  void grant(Functions::value_type& entry, const Waiter& waiter);
  void take_back(Function& function, Caller caller, std::uint64_t bytes);
  void recall_all();

  const std::uint64_t total_;
  std::uint64_t granted_ = 0;
  std::uint64_t arrivals_ = 0;
  Functions functions_;
  std::vector<Command> commands_;
};

}  // namespace oxcart::rpc
