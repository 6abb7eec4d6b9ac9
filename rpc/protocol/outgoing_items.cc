// What `OutgoingCalls` does for the items of streaming calls.

#include <fmt/format.h>

#include "protocol/outgoing_calls.h"

namespace oxcart::rpc {

CallState* OutgoingCalls::on_item(CallId id, std::uint32_t cost, TimePoint now) {
  Outgoing& outgoing = in_flight(id)->second;
  if (outgoing.mode != CallMode::kStream || outgoing.unread >= kItemWindow) {
    throw ProtocolError(fmt::format("an item came for call {}, which has no room for one", id));
  }
  outgoing.unread += cost;
  if (!outgoing.call) return nullptr;
  outgoing.deadline = kNever;
  Route& route = outgoing.route->second;
  route.last_progress = now;
  // A stream may last for any time, so its first item is what says how the function is doing.
  if (outgoing.items++ == 0) {
    ++route.flowing;
    route.health.on_success();
    if (route.stats != nullptr) route.stats->latency.add(now - outgoing.start);
  }
  return outgoing.call.get();
}

bool OutgoingCalls::await_item(CallId id, std::uint64_t taken, TimePoint deadline) {
  const auto entry = calls_.find(id);
  if (entry == calls_.end()) return false;
  if (entry->second.items == taken) entry->second.deadline = deadline;
  return true;
}

void OutgoingCalls::on_items_read(CallId id, std::uint32_t cost) {
  const auto entry = calls_.find(id);
  if (entry == calls_.end() || !entry->second.call) return;
  entry->second.unread -= cost;
  writer_->send_now({.kind = FrameKind::kItemsRead, .call = id, .load = cost}, {});
}

}  // namespace oxcart::rpc
