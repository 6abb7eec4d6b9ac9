#include "link.h"

#include <utility>

#include "os/memory.h"

namespace oxcart::rpc::simulator {
namespace {

using State = LinkProtocol::State;

CallTerms terms_of(const Record& record) {
  return {record.function,
          message_bytes(record.request.payload()),
          record.deadline,
          record.priority,
          {},
          record.mode};
}

}  // namespace

struct FakeLink::Connection final : ByteSink {
  Connection(Process& process, FakeSocket socket, bool shares_memory)
      : process(process), socket(std::move(socket)), shares_memory(shares_memory) {}

  std::size_t write(std::span<const std::string_view> pieces) override {
    std::size_t total = 0;
    for (const std::string_view piece : pieces) {
      const std::size_t count = socket.write(piece);
      total += count;
      if (count < piece.size()) break;
    }
    return total;
  }

  bool defer() override {
    if (shares_memory || process.world.random.one_in(2)) return false;
    on_flushed(Backlog::kPaused);
    return true;
  }

  void on_flushed(Backlog backlog) override {
    needs_flush = backlog != Backlog::kNone;
    if (backlog == Backlog::kPaused) process.host.wake_by(process.world.now + 10us);
  }

  Process& process;
  FakeSocket socket;
  const bool shares_memory;
  std::shared_ptr<FrameDecoder> decoder;
  bool needs_flush = false;
};

FakeLink::FakeLink(Process& process, std::string name)
    : process_(process),
      world_(process.world),
      name_(std::move(name)),
      protocol_(name_, process.own.limits) {}

std::shared_ptr<FakeLink> FakeLink::to(Process& process, const std::string& name) {
  std::shared_ptr<FakeLink>& link = process.links[name];
  if (!link) link = std::make_shared<FakeLink>(process, name);
  return link;
}

void FakeLink::settle(Effects& effects) {
  const State state = protocol_.state();
  const std::uint64_t earlier_stream = std::exchange(last_stream_, protocol_.stream());
  const bool is_new_stream = earlier_stream != last_stream_;
  const bool has_changed = std::exchange(last_state_, state) != state || is_new_stream;
  if (has_changed) {
    world_.trace("{} has stream {} to {} in State {}; last error: {}", process_.own.name,
                 last_stream_, name_, static_cast<int>(state), protocol_.last_error());
    if (state == State::kDown || state == State::kCut) connection_.reset();
    process_.sweep_soon();
  }
  if (is_new_stream) {
    life_ = ++process_.cluster.lives;
    unanswered_.clear();
    last_in_queue_.clear();
    process_.budget.forget({this, earlier_stream});
    deliver_commands();
  }
  for (Effects::Ending& ending : effects.ended) finish(ending);
  process_.service.on_effects(effects);
  process_.has_credit_news |= effects.credit_returned || has_changed;
  if (effects.credit_returned || effects.calls_abandoned > 0 || effects.flows_resumed ||
      has_changed) {
    process_.host.wake_by(world_.now);
  }
}

void FakeLink::finish(Effects::Ending& ending) {
  auto& call = static_cast<FakeCall&>(*ending.call);
  Record& record = *call.record;
  record.met_old_peer = protocol_.life() != 0 && !has_modes_;
  process_.cluster.ledger.on_end(record, ending.outcome);
  if (record.mode == CallMode::kOpen && std::holds_alternative<Message>(ending.outcome)) {
    process_.sessions.push_back({&record, shared_from_this(), protocol_.life()});
  }
  if (call.lent.empty()) return;
  protocol_.copy_borrowed(call.id);
  for (std::string& block : call.lent) std::ranges::fill(block, '!');
}

OutgoingMessage FakeLink::prepare(const Content& content, std::vector<std::string>* lent) {
  const bool is_up = protocol_.state() == State::kUp;
  Cluster& cluster = process_.cluster;
  OutgoingMessage message{content.schema, content.body};
  if (lent != nullptr) lent->reserve(content.blocks.size());
  for (const std::string_view bytes : content.blocks) {
    OutgoingBlock& block = message.blocks.emplace_back(OutgoingBlock{bytes, nullptr, nullptr});
    if (is_up && connection_->shares_memory && world_.random.one_in(2)) {
      block.placement = std::make_shared<Placement>(Placement{++cluster.last_offset});
      cluster.arena[cluster.last_offset] = copy_to_block(bytes);
    } else if (is_up && lent != nullptr) {
      block.bytes = lent->emplace_back(bytes);
    } else {
      block.copy = copy_to_block(bytes).data;
      block.bytes = {block.copy.get(), bytes.size()};
    }
  }
  return message;
}

std::shared_ptr<FakeCall> FakeLink::submit(Record& record, OutgoingCalls::WaiterId& turn) {
  auto call = std::make_shared<FakeCall>();
  call->record = &record;
  std::uint64_t& largest = process_.cluster.largest_call;
  largest = std::max(largest, terms_of(record).bytes + Credit::kCallOverhead);
  OutgoingCalls& calls = protocol_.outgoing();
  const std::optional<CallId> id = record.is_posted ? calls.adopt(terms_of(record), call)
                                                    : calls.begin(terms_of(record), call, turn);
  if (!id) return nullptr;
  if (record.mode == CallMode::kStream) record.deadline = kNever;
  record.admission = process_.cluster.admissions++;
  leave(record, turn);
  OutgoingMessage message = prepare(record.request, record.lends ? &call->lent : nullptr);
  send(*call, *id, message);
  return call;
}

void FakeLink::leave(const Record& record, OutgoingCalls::WaiterId turn) {
  if (turn == 0) return;
  protocol_.outgoing().leave(terms_of(record), turn);
  process_.has_credit_news = true;
}

void FakeLink::stop_expecting_grant(const Record& record) {
  protocol_.outgoing().stop_expecting_grant(terms_of(record));
}

void FakeLink::send(FakeCall& call, CallId id, OutgoingMessage& message) {
  call.id = id;
  call.link = weak_from_this();
  if (protocol_.state() != State::kUp && !protocol_.outgoing().has_backlog()) process_.sweep_soon();
  update([&](Effects& effects) { protocol_.outgoing().send(id, message, world_.now, effects); });
  process_.sweep_by(call.record->deadline);
}

void FakeLink::hand_over(FakeLink& target) {
  OutgoingCalls::Unsent unsent = protocol_.outgoing().take_unsent().value();
  process_.has_credit_news = true;
  unsent.terms.function = unsent.function;
  target.send(static_cast<FakeCall&>(*unsent.call),
              target.protocol_.outgoing().adopt(unsent.terms, unsent.call), unsent.message);
}

void FakeLink::mark_answered(FakeRequest& request) {
  request.is_answered = true;
  --process_.unanswered;
  if (request.arrival.request.stream == last_stream_)
    unanswered_.erase(request.arrival.request.call);
}

void FakeLink::send_item(const FakeRequest& request) {
  OutgoingMessage message = prepare(process_.cluster.ledger.on_item_sent(*request.record), nullptr);
  protocol_.send_item(request.arrival.request, message, world_.now);
}

void FakeLink::reply(FakeRequest& request) {
  mark_answered(request);
  OutgoingMessage message = prepare(request.record->reply, nullptr);
  protocol_.reply(request.arrival.request, message, process_.unanswered, world_.now);
}

void FakeLink::fail(FakeRequest& request, const Error& error) {
  mark_answered(request);
  protocol_.fail(request.arrival.request, error, process_.unanswered, world_.now);
}

void FakeLink::attach(FakeSocket socket, const Agreement& agreement, bool shares_memory) {
  const Adopt adopt = [&arena = process_.cluster.arena](const BlockEntry& entry) {
    const auto found = arena.extract(entry.arena_offset);
    require(!found.empty(), "a block was adopted twice");
    return found.mapped();
  };
  const auto connection = std::make_shared<Connection>(process_, std::move(socket), shares_memory);
  update([&](Effects& effects) {
    connection->decoder = protocol_.attach(*connection, agreement, shares_memory ? adopt : nullptr,
                                           world_.now, effects, process_.functions.all());
    connection_ = connection;
  });
  host_ = connection->socket.other_end().address.host;
  has_grants_ = (agreement.features & kFeatureGrants) != 0;
  has_modes_ = (agreement.features & kFeatureStreams) != 0;
  last_heard_ = world_.now;
  process_.cluster.resumes += agreement.resumes ? 1 : 0;
  process_.host.wake_by(world_.now);
}

void FakeLink::pump() {
  const std::shared_ptr<Connection> connection = connection_;
  if (!connection) return;
  if (connection->needs_flush) protocol_.flush(world_.now);
  bool has_bytes = false;
  bool has_frames = false;
  while (connection == connection_) {
    const std::optional<std::size_t> count = connection->socket.read(connection->decoder->room());
    if (count == 0) break;
    if (!count) {
      update([&](Effects& effects) { protocol_.cut("it was closed", world_.now, effects); });
      return;
    }
    has_bytes = true;
    last_heard_ = world_.now;
    if (std::optional<Frame> frame = connection->decoder->advance(*count)) {
      has_frames = true;
      receive(*frame);
    }
  }
  if (has_bytes && !has_frames) protocol_.on_heard(world_.now);
}

void FakeLink::receive(Frame& frame) {
  const FrameKind kind = frame.header.kind;
  if (kind == FrameKind::kRequest) return receive_request(frame);
  if (kind == FrameKind::kCancel && unanswered_.contains(frame.header.call)) {
    unanswered_[frame.header.call]->server_saw_cancel = true;
  }
  bool is_for_budget = false;
  update([&](Effects& effects) {
    protocol_.receive(frame, world_.now, effects);
    is_for_budget = effects.is_for_budget;
    if (auto* const call = static_cast<FakeCall*>(effects.item_for)) {
      process_.cluster.ledger.on_item_arrived(*call->record, frame.message);
      call->items.push_back(std::move(frame.message));
    }
  });
  if (kind == FrameKind::kNotice) process_.sweep_soon();
  if (is_for_budget) tell_budget(frame);
}

void FakeLink::tell_budget(const Frame& frame) {
  const FrameHeader& header = frame.header;
  const bool is_ask = header.kind == FrameKind::kAsk;
  world_.trace("{} hears {} {} {} bytes for {}", process_.own.name, name_,
               is_ask ? "ask" : "release", header.call, frame.name);
  if (is_ask) {
    process_.budget.ask({this, last_stream_}, frame.name, {header.call, header.priority});
  } else {
    process_.budget.release({this, last_stream_}, frame.name, header.call);
  }
  deliver_commands();
}

// The budget goes through its callers by their addresses, which a replay does not repeat.
void FakeLink::deliver_commands() {
  std::multimap<std::string_view, Budget::Command> by_name;
  for (const Budget::Command& command : process_.budget.take_commands()) {
    by_name.emplace(static_cast<FakeLink*>(command.caller.link)->name_, command);
  }
  for (const auto& [name, command] : by_name) {
    world_.trace("{} grants {} {} bytes for {}", process_.own.name, name, command.bytes,
                 command.function);
    static_cast<FakeLink*>(command.caller.link)->protocol_.carry_out(command);
  }
}

void FakeLink::receive_request(Frame& frame) {
  auto request = std::make_shared<FakeRequest>();
  std::optional<LinkProtocol::Arrival> arrival;
  update([&](Effects& effects) {
    arrival = protocol_.receive_request(frame, request->abandoned, world_.now, effects);
  });
  if (!arrival) return;
  request->link = shared_from_this();
  request->arrival = *arrival;
  request->record = &process_.cluster.ledger.on_arrival(frame, *arrival, process_.own, life_);
  unanswered_[frame.header.call] = request->record;
  check_credit(frame.name);
  check_budget();
  const Record& record = *request->record;
  if (has_grants_ && !is_glob(record.to) &&
      process_.functions.find(frame.name).queue != kOwnQueue) {
    const std::uint64_t last = std::exchange(last_in_queue_[record.priority], record.admission);
    require(last <= record.admission, "call {} was overtaken in its queue", record.number);
  }
  ++process_.unanswered;
  process_.service.on_request(std::move(request));
}

FakeLink::Held FakeLink::held_by(std::string_view function) const {
  Held held;
  for (const auto& [id, record] : unanswered_) {
    if (record->function != function) continue;
    ++held.calls;
    held.bytes += terms_of(*record).bytes + Credit::kCallOverhead;
  }
  return held;
}

void FakeLink::check_credit(std::string_view function) const {
  const auto [calls, bytes] = held_by(function);
  require(calls == 1 || bytes <= process_.own.limits.max_queued_bytes,
          "{} holds {} bytes of calls to {} from {}", process_.own.name, bytes, function, name_);
}

// The budget may be passed by one call for each function.
void FakeLink::check_budget() const {
  std::uint64_t bytes = 0;
  for (const auto& [name, link] : process_.links) {
    if (!link->has_grants_) continue;
    const std::uint64_t ungranted = ungranted_bytes(link->protocol_.limits());
    for (const std::string_view function : kFunctions) {
      bytes += std::max(link->held_by(function).bytes, ungranted) - ungranted;
    }
  }
  const std::uint64_t granted = process_.budget.granted();
  const std::uint64_t most = process_.own.limits.max_total_queued_bytes +
                             kFunctions.size() * process_.cluster.largest_call;
  require(bytes <= granted && granted <= most, "{} holds {} bytes on {} granted, past its budget",
          process_.own.name, bytes, granted);
}

void FakeLink::check_failure_detection() const {
  const TimePoint since = std::max(last_heard_, process_.host.frozen_until);
  require(protocol_.stream() == 0 || world_.now <= since + protocol_.limits().dead_after,
          "{} has not noticed the silence of {}", process_.own.name, name_);
}

}  // namespace oxcart::rpc::simulator
