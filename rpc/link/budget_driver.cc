#include "link/budget_driver.h"

#include "link/link.h"

namespace oxcart::rpc {

void BudgetDriver::ask(Link& link, std::uint64_t stream, std::string_view function,
                       const Budget::Ask& ask) {
  const Lock lock(mutex_);
  if (link.stream() != stream) return;  // It may have been forgotten already.
  budget_.ask({&link, stream}, function, ask);
  deliver_commands();
}

void BudgetDriver::release(Link& link, std::uint64_t stream, std::string_view function,
                           std::uint64_t bytes) {
  const Lock lock(mutex_);
  budget_.release({&link, stream}, function, bytes);
  deliver_commands();
}

void BudgetDriver::forget(Link& link, std::uint64_t stream) {
  const Lock lock(mutex_);
  budget_.forget({&link, stream});
  deliver_commands();
}

std::size_t BudgetDriver::waiting() const {
  const Lock lock(mutex_);
  return budget_.waiting();
}

void BudgetDriver::deliver_commands() {
  for (const Budget::Command& command : budget_.take_commands()) {
    static_cast<Link*>(command.caller.link)->deliver(command);
  }
}

}  // namespace oxcart::rpc
