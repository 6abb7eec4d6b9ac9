#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string_view>

#include "protocol/budget.h"

namespace oxcart::rpc {

class Link;

/// A node's `Budget`, made safe for threads. It passes the budget's orders on to the links, so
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
  void deliver_orders();

  mutable std::mutex mutex_;  // Held while orders are delivered, which keeps them in order.
  Budget budget_;
};

}  // namespace oxcart::rpc
