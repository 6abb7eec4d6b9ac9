#include "protocol/incoming_calls.h"

#include <fmt/format.h>

#include <algorithm>

namespace oxcart::rpc {
namespace {

[[noreturn]] void throw_without_credit(std::string_view function) {
  throw ProtocolError(fmt::format("a call to '{}' came without credit", printable(function)));
}

}  // namespace

std::uint64_t IncomingCalls::room_for(std::string_view function) const {
  const auto* found = functions_.find(function);
  const Credit credit = found != nullptr ? found->second.credit : Credit();
  if (!credit.allows(0, window_)) throw_without_credit(function);
  return credit.room(window_);
}

std::shared_ptr<const Flow> IncomingCalls::add(const Frame& request, std::atomic<bool>& abandoned) {
  const std::uint64_t bytes = message_bytes(request.message);
  auto& entry = functions_.find_or_add(request.name);
  Function& function = entry.second;
  if (!function.credit.allows(bytes, window_) || calls_.size() >= kMaxCallsInFlight) {
    throw_without_credit(request.name);
  }
  const FrameHeader& header = request.header;
  if (!calls_.add(header.call, {&entry, bytes, header.priority, &abandoned})) {
    throw ProtocolError(fmt::format("call {} came twice", header.call));
  }
  function.credit.take(bytes);
  if (!is_reserved(request.name)) ++unanswered_;
  return function.flow;
}

void IncomingCalls::abandon(CallId call, Effects& effects) {
  const auto found = calls_.find(call);
  if (found == calls_.end() || found->second.abandoned == nullptr) return;
  if (!found->second.abandoned->exchange(true)) ++effects.calls_abandoned;
}

void IncomingCalls::abandon_all(Effects& effects) {
  for (const auto& [call, incoming] : calls_) abandon(call, effects);
  calls_.clear();
  functions_.clear();
  unanswered_ = 0;
}

void IncomingCalls::answer(FrameHeader header, Parcel& parcel, TimePoint now) {
  const auto found = calls_.find(header.call);
  if (found == calls_.end() || found->second.abandoned == nullptr) return;
  Incoming& incoming = found->second;
  auto& [name, function] = *incoming.function;
  incoming.abandoned = nullptr;
  if (!is_reserved(name)) --unanswered_;
  // One or two huge answers do not pause the function, or small calls would be stuck behind them.
  incoming.answer_bytes = std::min(parcel.content_bytes(), window_ / 2);
  function.answer_bytes += incoming.answer_bytes;
  if (should_pause(function)) function.flow->paused_ = true;
  header.priority = incoming.priority;
  writer_.send({header, name}, parcel, unanswered_ > 0, now);
}

void IncomingCalls::on_answer_read(CallId call, Effects& effects) {
  const auto found = calls_.find(call);
  if (found == calls_.end()) return;
  const Incoming incoming = found->second;
  calls_.erase(found);
  auto& [name, function] = *incoming.function;
  function.credit.give_back(incoming.bytes);
  function.answer_bytes -= incoming.answer_bytes;
  update_flow(function, effects);
  if (function.credit.unused() && functions_.size() > kIdleFunctionsKept) {
    functions_.erase(name);
  }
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
