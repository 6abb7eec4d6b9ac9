#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "oxcart/base/mutex.h"
#include "protocol/budget.h"

namespace oxcart::rpc {

class Link;

/// A node's `Budget`, made safe for threads. It passes the budget's commands on to the links, so
/// whoever calls it must hold no link's lock.
class BudgetDriver {
 public:
  explicit BudgetDriver(std::uint64_t total) : budget_(total) {}

  void ask(Link& link, std::uint64_t stream, std::string_view function, const Budget::Ask& ask);
  void release(Link& link, std::uint64_t stream, std::string_view function, std::uint64_t bytes);
  /// It must follow the end of every stream, since the budget points to the link until then.
  void forget(Link& link, std::uint64_t stream);
  std::size_t waiting() const;

 private:
  void deliver_commands() OXCART_REQUIRES(mutex_);

  mutable Mutex mutex_;  // It is held while commands are delivered, to keep their order.
  Budget budget_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart::rpc
