#include "oxcart/batching/fair_share.h"

namespace oxcart {

FairShare::Ticket FairShare::admit(const void* caller, std::int32_t priority, std::int64_t rows) {
  auto found = accounts_.find({priority, caller});
  if (found == accounts_.end()) {
    forget_idle();
    const auto other = accounts_.lower_bound({priority, nullptr});
    auto account = std::make_shared<Account>();
    account->round_served = other != accounts_.end() && other->first.first == priority
                                ? other->second->round_served
                                : std::make_shared<std::uint64_t>(0);
    found = accounts_.emplace(std::pair(priority, caller), std::move(account)).first;
  }
  Account& account = *found->second;
  if (found->second.use_count() == 1) account.next_round = 0;

  // Empty arrays can claim any number of rows, and the rounds must not overflow.
  constexpr std::int64_t kMostTurns = 1 << 20;
  Ticket ticket;
  ticket.rank_ = {-std::int64_t{priority}, std::max(account.next_round, *account.round_served + 1),
                  ++arrivals_};
  ticket.account_ = found->second;
  account.next_round = ticket.rank_.round + std::clamp<std::int64_t>(rows, 1, kMostTurns);
  return ticket;
}

// Each time that the accounts have doubled, which takes constant time for each.
void FairShare::forget_idle() {
  constexpr std::size_t kAlwaysKept = 64;
  if (accounts_.size() < 2 * std::max(accounts_kept_, kAlwaysKept)) return;
  std::erase_if(accounts_, [](const auto& entry) { return entry.second.use_count() == 1; });
  accounts_kept_ = accounts_.size();
}

}  // namespace oxcart
