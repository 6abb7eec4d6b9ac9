#include "protocol/incoming_calls.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

namespace oxcart::rpc {
namespace {

[[noreturn]] void throw_without_credit(std::string_view function) {
  throw ProtocolError(fmt::format("a call to '{}' came without credit", printable(function)));
}

}  // namespace

std::uint64_t IncomingCalls::limit_of(std::string_view name, std::uint64_t granted) const {
  return ungranted_ && !is_reserved(name) ? *ungranted_ + granted : ~std::uint64_t{0};
}

std::uint64_t IncomingCalls::room_for(std::string_view function) const {
  const auto* found = functions_.find(function);
  const Credit credit = found != nullptr ? found->second.credit : Credit();
  const std::uint64_t limit = limit_of(function, found != nullptr ? found->second.granted : 0);
  if (!credit.allows(0, window_) || credit.held_with(0) > limit) throw_without_credit(function);
  return std::min(credit.room(window_), limit - credit.held_with(0));
}

void IncomingCalls::take_credit(Entry& entry, std::uint64_t bytes) {
  auto& [name, function] = entry;
  if (!function.credit.allows(bytes, window_) ||
      function.credit.held_with(bytes) > limit_of(name, function.granted)) {
    throw_without_credit(name);
  }
  function.credit.take(bytes);
}

void IncomingCalls::open_transfer(const Frame& head, std::uint64_t bytes, TimePoint deadline) {
  Entry& entry = functions_.find_or_add(head.name);
  take_credit(entry, bytes);
  transfers_[head.header.slot] = {&entry, bytes, deadline};
}

void IncomingCalls::update_transfer(std::uint16_t slot, std::uint64_t bytes) {
  const auto found = transfers_.find(slot);
  if (found == transfers_.end()) return;
  Transfer& transfer = found->second;
  transfer.function->second.credit.give_back(std::exchange(transfer.bytes, bytes));
  take_credit(*transfer.function, bytes);
}

TimePoint IncomingCalls::close_transfer(std::uint16_t slot) {
  const auto found = transfers_.extract(slot);
  if (!found) return kNever;
  const Transfer& transfer = found.mapped();
  transfer.function->second.credit.give_back(transfer.bytes);
  drop_if_idle(*transfer.function);
  return transfer.deadline;
}

std::shared_ptr<const Flow> IncomingCalls::add(const Frame& request, std::atomic<bool>& abandoned) {
  const std::uint64_t bytes = message_bytes(request.message);
  Entry& entry = functions_.find_or_add(request.name);
  Function& function = entry.second;
  if (calls_.size() >= kMaxCallsInFlight) throw_without_credit(request.name);
  take_credit(entry, bytes);
  const FrameHeader& header = request.header;
  if (!calls_.try_emplace(header.call, Incoming{&entry, bytes, header.priority, &abandoned})
           .second) {
    throw ProtocolError(fmt::format("call {} came twice", header.call));
  }
  if (!is_reserved(request.name)) ++unanswered_;
  return function.flow;
}

std::shared_ptr<const Flow> IncomingCalls::add_items(CallId call) {
  const std::shared_ptr<Items>& items = calls_.at(call).items = std::make_shared<Items>();
  return {items, &items->flow};
}

void IncomingCalls::abandon(CallId call, Request::Status why, Effects& effects) {
  const auto found = calls_.find(call);
  if (found == calls_.end() || found->second.abandoned == nullptr) return;
  if (found->second.abandoned->exchange(true)) return;
  found->second.status = why;
  ++effects.calls_abandoned;
}

void IncomingCalls::abandon_all(Effects& effects) {
  for (const auto& [call, incoming] : calls_) abandon(call, Request::Status::kCallerLost, effects);
  calls_.clear();
  transfers_.clear();
  functions_.clear();
  unanswered_ = 0;
}

Request::Status IncomingCalls::why_abandoned(CallId call) {
  const auto found = calls_.find(call);
  return found != calls_.end() ? found->second.status : Request::Status::kCallerLost;
}

void IncomingCalls::grant(std::string_view function, std::uint64_t bytes) {
  functions_.find_or_add(function).second.granted += bytes;
  writer_.send_about(function, FrameKind::kGrant, bytes);
}

void IncomingCalls::on_released(std::string_view function, std::uint64_t bytes) {
  Entry* const entry = functions_.find(function);
  if (entry == nullptr || bytes > entry->second.granted) {
    throw ProtocolError(
        fmt::format("it releases more for '{}' than it was granted", printable(function)));
  }
  Function& state = entry->second;
  state.granted -= bytes;
  if (state.credit.held() > limit_of(function, state.granted)) {
    throw ProtocolError(
        fmt::format("it releases what its calls to '{}' hold", printable(function)));
  }
  drop_if_idle(*entry);
}

void IncomingCalls::drop_if_idle(const Entry& entry) {
  const auto& [name, function] = entry;
  if (functions_.size() > kIdleFunctionsKept && function.credit.unused() && function.granted == 0) {
    functions_.erase(name);
  }
}

void IncomingCalls::answer(FrameHeader header, OutgoingMessage& message, TimePoint now) {
  const auto found = calls_.find(header.call);
  if (found == calls_.end() || found->second.abandoned == nullptr) return;
  Incoming& incoming = found->second;
  auto& [name, function] = *incoming.function;
  incoming.abandoned = nullptr;
  if (!is_reserved(name)) --unanswered_;
  // One or two huge answers do not pause the function, or small calls would be stuck behind them.
  incoming.answer_bytes = std::min(message.content_bytes(), window_ / 2);
  function.answer_bytes += incoming.answer_bytes;
  if (should_pause(function)) function.flow->paused_ = true;
  header.priority = incoming.priority;
  writer_.send({.header = header, .function = name, .is_streamed = incoming.items != nullptr},
               message, unanswered_ > 0, now);
}

void IncomingCalls::send_item(CallId call, OutgoingMessage& message, TimePoint now) {
  const auto found = calls_.find(call);
  if (found == calls_.end()) return;
  const Incoming& incoming = found->second;
  if (incoming.abandoned == nullptr || incoming.abandoned->load()) return;
  Items& items = *incoming.items;
  items.sent += item_cost(message_bytes(message));
  if (items.sent >= kItemWindow) items.flow.paused_ = true;
  const FrameHeader header{.kind = FrameKind::kItem, .call = call, .priority = incoming.priority};
  writer_.send({.header = header, .function = incoming.function->first, .is_streamed = true},
               message, unanswered_ > 1, now);
}

void IncomingCalls::on_item_arrived(CallId call, std::uint32_t cost) {
  const auto found = calls_.find(call);
  if (found != calls_.end()) found->second.items->arrived += cost;
}

// A caller that could claim items which are still on their way would fill this end's memory.
void IncomingCalls::on_items_read(CallId call, std::uint32_t cost, Effects& effects) {
  const auto found = calls_.find(call);
  if (found == calls_.end()) return;
  Items* const items = found->second.items.get();
  if (items == nullptr || cost > items->arrived) {
    throw ProtocolError(fmt::format("it has read more items of call {} than it was sent", call));
  }
  items->arrived -= cost;
  items->sent -= cost;
  if (items->sent < kItemWindow && items->flow.paused_.exchange(false))
    effects.flows_resumed = true;
}

void IncomingCalls::on_answer_read(CallId call, Effects& effects) {
  const auto found = calls_.find(call);
  if (found == calls_.end()) return;
  const Incoming incoming = std::move(found->second);
  calls_.erase(found);
  Function& function = incoming.function->second;
  function.credit.give_back(incoming.bytes);
  function.answer_bytes -= incoming.answer_bytes;
  update_flow(function, effects);
  drop_if_idle(*incoming.function);
}

void IncomingCalls::set_cut(bool is_cut, Effects& effects) {
  is_cut_ = is_cut;
  for (const auto& [name, function] : functions_) update_flow(function, effects);
}

void IncomingCalls::update_flow(const Function& function, Effects& effects) const {
  const bool paused = should_pause(function);
  if (paused == function.flow->is_paused()) return;
  function.flow->paused_ = paused;
  effects.flows_resumed |= !paused;
}

}  // namespace oxcart::rpc
