#pragma once

#include <algorithm>
#include <deque>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "link/call_state.h"
#include "protocol/link_protocol.h"
#include "support.h"

namespace oxcart::rpc {

inline constexpr std::size_t kAllBytes = ~std::size_t{0};

/// A `LinkProtocol`, and what stands in for its driver.
struct ProtocolEnd final : ByteSink {
  struct Served {
    std::string function;
    Message message;
    std::atomic<bool> abandoned{false};
    LinkProtocol::Arrival arrival{};
  };

  ProtocolEnd(std::string peer, std::uint64_t instance, const Limits& limits)
      : instance(instance),
        protocol(std::move(peer), limits),
        budget(limits.max_total_queued_bytes) {}

  std::size_t write(std::span<const std::string_view> pieces) override {
    const std::size_t before = wire.size();
    for (const std::string_view piece : pieces) wire += piece.substr(0, capacity - wire.size());
    return wire.size() - before;
  }
  bool defer() override { return false; }
  void on_flushed(Backlog /*backlog*/) override {}

  void read(std::string_view bytes, TimePoint now) {
    while (!bytes.empty() && protocol.stream() != 0) {
      const std::span<char> room = decoder->room();
      const std::size_t count = bytes.copy(room.data(), room.size());
      bytes.remove_prefix(count);
      if (std::optional<Frame> frame = decoder->advance(count)) receive(*frame, now);
    }
  }

  void receive(Frame& frame, TimePoint now) {
    heard.push_back(frame.header);
    if (frame.header.kind != FrameKind::kRequest) {
      protocol.receive(frame, now, effects);
      if (std::exchange(effects.is_for_budget, false)) tell_budget(frame);
      if (std::exchange(effects.item_for, nullptr) != nullptr) {
        items.push_back(std::move(frame.message));
      }
      return;
    }
    Served& request = served.emplace_back();
    const auto arrival = protocol.receive_request(frame, request.abandoned, now, effects);
    if (!arrival) return served.pop_back();
    request.arrival = *arrival;
    request.function = frame.name;
    request.message = std::move(frame.message);
  }

  void tell_budget(const Frame& frame) {
    const Budget::Caller caller{this, protocol.stream()};
    frame.header.kind == FrameKind::kAsk
        ? budget.ask(caller, frame.name, {frame.header.call, frame.header.priority})
        : budget.release(caller, frame.name, frame.header.call);
    deliver_commands();
  }

  /// A test may stand for other callers of the budget, whose commands go nowhere.
  void deliver_commands() {
    for (const Budget::Command& command : budget.take_commands()) {
      if (command.caller.link == this) protocol.carry_out(command);
    }
  }

  std::size_t count_heard(FrameKind kind) const {
    return std::ranges::count(heard, kind, &FrameHeader::kind);
  }
  const Error& error(std::size_t index) const {
    return std::get<Error>(effects.ended.at(index).outcome);
  }
  std::string_view result(std::size_t index) const {
    return std::get<Message>(effects.ended.at(index).outcome).body;
  }

  const std::uint64_t instance;
  std::deque<Served> served;
  LinkProtocol protocol;
  Budget budget;
  FunctionList functions;
  Effects effects;
  std::shared_ptr<FrameDecoder> decoder;
  std::vector<FrameHeader> heard;
  std::vector<Message> items;  ///< Of all its streaming calls.
  std::string wire;            ///< Written, and not carried yet.
  std::size_t capacity = kAllBytes;
};

/// Two `LinkProtocol`s, with bytes carried by hand and a clock that the test sets. The client
/// leads.
class ProtocolPair {
 public:
  static constexpr Limits kLimits{.max_message_bytes = 10'000, .max_queued_bytes = 4000};

  struct Extras {
    TimePoint deadline = kNever;
    std::int32_t priority = 0;
    std::string_view schema{};
    std::string_view lent{};
    CallMode mode = CallMode::kCall;
  };

  explicit ProtocolPair(const Limits& own = kLimits)
      : agreed(own), client("server", 1, own), server("client", 2, own) {}

  /// A handshake over a new connection. What was in the old one is lost.
  void attach(ProtocolEnd& leader, ProtocolEnd& follower, const Adopt& adopt = nullptr) {
    const ResumePoint first =
        leader.protocol.accept({follower.instance, ++attempt}, now, leader.effects);
    const ResumePoint second =
        follower.protocol.accept({leader.instance, attempt, first}, now, follower.effects);
    const bool resumes = first.stream != 0 && first.stream == second.stream;
    const auto attach_one = [&](ProtocolEnd& end, const ProtocolEnd& other, ResumePoint others) {
      end.wire.clear();
      const Agreement agreement{other.instance, attempt, agreed,
                                resumes ? std::optional(others) : std::nullopt, features};
      end.decoder =
          end.protocol.attach(end, agreement, adopt, now, end.effects, end.functions.all());
    };
    attach_one(leader, follower, second);
    attach_one(follower, leader, first);
  }

  /// Brings both ends up. The calls of the client's backlog are written, but not carried.
  void open(const Adopt& adopt = nullptr) {
    attach(client, server, adopt);
    to_server();
    to_client();
  }

  void cut() {
    for (ProtocolEnd* end : {&client, &server}) {
      end->protocol.cut("cut", now, end->effects);
      end->wire.clear();
    }
  }

  /// Returns how many bytes went.
  std::size_t carry(ProtocolEnd& from, ProtocolEnd& to, std::size_t most = kAllBytes) const {
    from.protocol.flush(now);
    const std::string bytes = from.wire.substr(0, most);
    from.wire.erase(0, most);
    to.read(bytes, now);
    return bytes.size();
  }
  std::size_t to_server(std::size_t most = kAllBytes) { return carry(client, server, most); }
  std::size_t to_client(std::size_t most = kAllBytes) { return carry(server, client, most); }
  void deliver() {
    while (to_server() > 0 || to_client() > 0) {
    }
  }

  OutgoingCalls& calls() { return client.protocol.outgoing(); }

  /// Zero when there is no credit.
  CallId call(std::string_view function, std::string_view body, const Extras& extras) {
    OutgoingMessage message{extras.schema, body};
    if (!extras.lent.empty()) message.blocks.push_back({extras.lent, nullptr, nullptr});
    const CallTerms terms{
        function, message.content_bytes(), extras.deadline, extras.priority, now, extras.mode};
    OutgoingCalls::WaiterId turn = 0;
    const std::optional<CallId> id = calls().begin(terms, std::make_shared<CallState>(), turn);
    id ? calls().send(*id, message, now, client.effects) : calls().leave(terms, turn);
    return id.value_or(0);
  }
  CallId call(std::string_view function, std::string_view body = {}) {
    return call(function, body, Extras());
  }
  void cancel(CallId id) { calls().cancel(id, now, client.effects); }
  TimePoint expire(TimePoint time, const std::string& trouble = {}) {
    return calls().expire(time, [&trouble] { return trouble; }, client.effects);
  }

  void reply(std::size_t index, std::string_view body = {}, std::uint32_t load = 0) {
    OutgoingMessage message{{}, body};
    server.protocol.reply(server.served.at(index).arrival.request, message, load, now);
  }

  void send_item(std::size_t index, std::string_view body = {}, std::string_view schema = {}) {
    OutgoingMessage message{schema, body};
    server.protocol.send_item(server.served.at(index).arrival.request, message, now);
  }

  std::vector<std::string> served_functions() const {
    std::vector<std::string> names;
    names.reserve(server.served.size());
    for (const ProtocolEnd::Served& request : server.served) names.push_back(request.function);
    return names;
  }

  /// With its overhead, it takes half of the window.
  const std::string payload = std::string(976, 'x');
  TimePoint now{1000s};
  Limits agreed;
  std::uint32_t features = 0;
  std::uint64_t attempt = 0;
  ProtocolEnd client;
  ProtocolEnd server;
};

}  // namespace oxcart::rpc
