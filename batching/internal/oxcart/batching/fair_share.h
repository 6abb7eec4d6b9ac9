#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <utility>

namespace oxcart {

/// A place in a queue. The lowest goes first.
struct Rank {
  auto operator<=>(const Rank&) const = default;

  std::int64_t falling_priority = 0;
  std::uint64_t round = 0;
  std::uint64_t arrival = 0;
};

/// Ranks tasks by priority and, within one, so that callers take turns: each caller's tasks go into
/// successive rounds, and a newcomer's into the next one. It has no I/O, threads or clock.
class FairShare {
  struct Account {
    std::shared_ptr<std::uint64_t> round_served;  // At its priority.
    std::uint64_t next_round = 0;
  };

 public:
  /// Keep it until its task has ended. A caller that has none owes nothing for its past.
  class Ticket {
   public:
    const Rank& rank() const { return rank_; }
    /// The task starts. It needs the same lock as `admit`.
    void redeem() const {
      *account_->round_served = std::max(*account_->round_served, rank_.round);
    }

   private:
    friend class FairShare;

    Rank rank_;
    std::shared_ptr<Account> account_;
  };

  /// The task counts for `rows` turns.
  Ticket admit(const void* caller, std::int32_t priority, std::int64_t rows);

 private:
  void forget_idle();

  std::map<std::pair<std::int32_t, const void*>, std::shared_ptr<Account>> accounts_;
  std::size_t accounts_kept_ = 0;
  std::uint64_t arrivals_ = 0;
};

}  // namespace oxcart
