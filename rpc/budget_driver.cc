#include "budget_driver.h"

#include "link.h"

namespace oxcart::rpc {

void BudgetDriver::ask(Link& link, std::uint64_t stream, std::string_view function,
                       const Budget::Ask& ask) {
  const std::scoped_lock lock(mutex_);
  if (link.stream() != stream) return;  // It may have been forgotten already.
  budget_.ask({&link, stream}, function, ask);
  deliver_orders();
}

void BudgetDriver::release(Link& link, std::uint64_t stream, std::string_view function,
                           std::uint64_t bytes) {
  const std::scoped_lock lock(mutex_);
  budget_.release({&link, stream}, function, bytes);
  deliver_orders();
}

void BudgetDriver::forget(Link& link, std::uint64_t stream) {
  const std::scoped_lock lock(mutex_);
  budget_.forget({&link, stream});
  deliver_orders();
}

std::size_t BudgetDriver::waiting() const {
  const std::scoped_lock lock(mutex_);
  return budget_.waiting();
}

void BudgetDriver::deliver_orders() {
  for (const Budget::Order& order : budget_.take_orders()) {
    static_cast<Link*>(order.caller.link)->deliver(order);
  }
}

}  // namespace oxcart::rpc
