#include "ledger.h"

#include "protocol/credit.h"
#include "protocol/names.h"

namespace oxcart::rpc::simulator {
namespace {

std::string_view noise(Random& random, std::size_t size) {
  static const std::string stock = [] {
    std::string bytes;
    for (Random source(0); bytes.size() < (1 << 20);) bytes += bytes_of(source.next());
    return bytes;
  }();
  return std::string_view(stock).substr(random.below(stock.size() - size), size);
}

// As docs/wire-format.md has them.
constexpr std::uint64_t kWindow = 1 << 20;
std::uint64_t cost_of(std::uint64_t bytes) { return std::min(bytes + 8192, kWindow / 2); }

}  // namespace

bool Content::is_same_as(const Message& message) const {
  const auto bytes = [](const Block& block) {
    return std::string_view(block.data.get(), block.size);
  };
  return schema == *message.schema && body == message.body &&
         std::ranges::equal(blocks, message.blocks, {}, {}, bytes);
}

Content Ledger::make_content(std::uint64_t number, std::size_t bytes) {
  Random& random = world_.random;
  Content content{random.pick<std::string_view>({"", "a schema", "another", "and a third one"}),
                  std::string(bytes_of(number)),
                  {}};
  for (std::uint64_t blocks = random.below(4); blocks > 0; --blocks) {
    const std::size_t size = random.one_in(8) ? 0 : random.below(bytes + 1);
    content.blocks.push_back(noise(random, size));
    bytes -= size;
  }
  content.body += noise(random, bytes);
  return content;
}

Record& Ledger::open(const Plan& plan, const Host& host, std::uint64_t caller) {
  const std::uint64_t number = records_.size();
  Record& record = records_.emplace_back(Record{plan, number, &host, caller});
  record.timeout = plan.deadline - world_.now;
  record.request = make_content(number, plan.request_bytes);
  record.reply = make_content(number, plan.reply_bytes);
  for (const std::size_t bytes : plan.item_bytes) {
    record.items.push_back(make_content(number << 32 | record.items.size(), bytes));
  }
  ++totals_["calls"];
  world_.trace("{} makes call {} to {} on {}: CallMode {}, {} bytes, priority {}, timeout {:g} s",
               host.name, number, plan.function, plan.to, static_cast<int>(plan.mode),
               plan.request_bytes, plan.priority, in_seconds(record.timeout));
  return record;
}

Record& Ledger::on_arrival(const Frame& frame, const LinkProtocol::Arrival& arrival,
                           const Hello& server, std::uint64_t life) {
  const auto number = RecordReader(frame.message.body).take<std::uint64_t>();
  require(number < records_.size(), "a request is corrupted");
  Record& record = records_[number];
  world_.trace("{} receives call {}", server.name, number);
  require(record.request.is_same_as(frame.message) && frame.name == record.function &&
              frame.header.priority == record.priority,
          "the request of call {} is corrupted", number);
  require(matches(record.to, server.name), "call {} went to {}", number, server.name);
  require(record.server == 0, "call {} was acted on twice", number);
  require(arrival.mode == record.mode, "call {} came in the wrong mode", number);
  const TimePoint deadline = arrival.deadline;
  require(record.mode == CallMode::kStream
              ? deadline == kNever
              : deadline >= record.deadline && deadline <= after(world_.now, record.timeout),
          "call {} came with the wrong deadline", number);
  if (Record* const session = record.session) {
    require(life == session->life, "call {} reached another life than its session's", number);
    require(std::exchange(session->last_in_session, record.admission) <= record.admission,
            "call {} was overtaken in its session", number);
    ++totals_["calls in sessions"];
  }
  record.server = server.instance;
  record.life = life;
  return record;
}

void Ledger::on_start(Record& record, std::int64_t offset, std::int64_t rows, bool is_batched) {
  const std::uint64_t number = record.number;
  world_.trace("call {} starts {} rows from {}", number, rows, offset);
  require(offset == record.rows_started, "call {} ran a row twice, or skipped one", number);
  require(!record.is_said_not_to_run, "call {} ran after may_have_run was false", number);
  require(!record.server_saw_cancel, "call {} started after its cancellation had come", number);
  record.rows_started += rows;
  if (is_batched || is_glob(record.to) || record.is_posted) return;
  std::uint64_t& last =
      last_started_[{record.caller, record.server, record.function, record.priority}];
  require(last <= number, "call {} started after call {}", number, last);
  last = number;
}

const Content& Ledger::on_item_sent(Record& record) {
  world_.trace("call {} sends item {}", record.number, record.items_sent);
  require(record.unread < kWindow, "call {} sends an item past its window", record.number);
  const Content& item = record.items.at(record.items_sent++);
  record.unread += cost_of(message_bytes(item.payload()));
  if (record.unread >= kWindow) ++totals_["full windows"];
  return item;
}

void Ledger::on_item_arrived(Record& record, const Message& item) {
  const std::size_t index = record.items_arrived++;
  world_.trace("call {} receives item {}", record.number, index);
  require(!record.has_ended, "call {} got an item after its end", record.number);
  require(index < record.items_sent && record.items[index].is_same_as(item),
          "item {} of call {} is out of order, or corrupted", index, record.number);
  record.deadline = kNever;
  ++totals_["items"];
}

void Ledger::on_item_taken(Record& record, const Message& item) {
  record.unread -= cost_of(message_bytes(item));
}

void Ledger::on_end(Record& record, const std::variant<Message, Error>& outcome) {
  const std::uint64_t number = record.number;
  const Error* error = std::get_if<Error>(&outcome);
  world_.trace("call {} ends: {}", number, error != nullptr ? error->what() : "a result");
  require(!std::exchange(record.has_ended, true), "call {} ended twice", number);
  require(world_.now <= std::max(std::min(record.due, record.deadline), record.host->frozen_until),
          "call {} ended late", number);
  const bool is_complete = error == nullptr || error->kind() == ErrorKind::kRemote;
  require(!is_complete || record.items_arrived == record.items.size(),
          "call {} ended before its last item", number);
  if (error != nullptr) return check_error(record, *error);
  require(record.rows_started == record.rows && !record.raises &&
              record.reply.is_same_as(std::get<Message>(outcome)),
          "the result of call {} is not its own", number);
  ++totals_["results"];
}

void Ledger::check_error(Record& record, const Error& error) const {
  if (!error.may_have_run()) {
    require(record.rows_started == 0, "call {} has run, but may_have_run is false: {}",
            record.number, error.what());
    record.is_said_not_to_run = true;
  }
  bool is_deserved = false;
  switch (error.kind()) {
    case ErrorKind::kRemote:
      is_deserved = record.raises && error.traceback() == std::to_string(record.number);
      break;
    case ErrorKind::kTimeout:
    case ErrorKind::kOverloaded:
      is_deserved = world_.now >= record.deadline;
      break;
    case ErrorKind::kCancelled:
      is_deserved = record.was_cancelled || record.may_be_lost;
      break;
    case ErrorKind::kPeerLost:
    case ErrorKind::kSessionLost:
      is_deserved = record.may_be_lost;
      break;
    case ErrorKind::kOther:
      is_deserved = record.met_old_peer && record.mode != CallMode::kCall;
      break;
    default:
      break;
  }
  require(is_deserved, "call {} failed for no good reason: {}", record.number, error.what());
}

void Ledger::on_death(std::uint64_t instance, TimePoint noticed_by) {
  for (Record& record : records_) {
    if (record.caller == instance) record.has_ended = true;
    if (record.server == instance) record.due = std::min(record.due, noticed_by);
  }
}

const Record* Ledger::first_open() const {
  const auto found = std::ranges::find(records_, false, &Record::has_ended);
  return found != records_.end() ? &*found : nullptr;
}

}  // namespace oxcart::rpc::simulator
