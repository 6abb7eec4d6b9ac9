#include "ledger.h"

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
  record.due = plan.deadline;
  world_.trace("{} makes call {} to {} on {}: {} bytes, priority {}, timeout {:g} s", host.name,
               number, plan.function, plan.to, plan.request_bytes, plan.priority,
               in_seconds(record.timeout));
  return record;
}

Record& Ledger::on_arrival(const Frame& frame, TimePoint deadline, const Hello& server) {
  const auto number = RecordReader(frame.message.body).take<std::uint64_t>();
  require(number < records_.size(), "a request is corrupted");
  Record& record = records_[number];
  world_.trace("{} receives call {}", server.name, number);
  require(record.request.is_same_as(frame.message) && frame.name == record.function &&
              frame.header.priority == record.priority,
          "the request of call {} is corrupted", number);
  require(matches(record.to, server.name), "call {} went to {}", number, server.name);
  require(record.server == 0, "call {} was acted on twice", number);
  require(deadline >= record.deadline && deadline <= after(world_.now, record.timeout),
          "call {} came with the wrong deadline", number);
  record.server = server.instance;
  return record;
}

void Ledger::on_start(Record& record, std::int64_t offset, std::int64_t rows, bool is_batched) {
  const std::uint64_t number = record.number;
  world_.trace("call {} starts {} rows from {}", number, rows, offset);
  require(offset == record.rows_started, "call {} ran a row twice, or skipped one", number);
  require(!record.is_said_not_to_run, "call {} ran after may_have_run was false", number);
  require(!record.server_saw_cancel, "call {} started after its cancellation had come", number);
  record.rows_started += rows;
  if (is_batched || is_glob(record.to)) return;
  std::uint64_t& last =
      last_started_[{record.caller, record.server, record.function, record.priority}];
  require(last <= number, "call {} started after call {}", number, last);
  last = number;
}

void Ledger::on_end(Record& record, const std::variant<Message, Error>& outcome) {
  const std::uint64_t number = record.number;
  const Error* error = std::get_if<Error>(&outcome);
  world_.trace("call {} ends: {}", number, error != nullptr ? error->what() : "a result");
  require(!std::exchange(record.has_ended, true), "call {} ended twice", number);
  require(world_.now <= std::max(record.due, record.host->frozen_until), "call {} ended late",
          number);
  if (error != nullptr) return check_error(record, *error);
  require(record.rows_started == record.rows && !record.raises &&
              record.reply.is_same_as(std::get<Message>(outcome)),
          "the result of call {} is not its own", number);
  ++results_;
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
      is_deserved = record.may_be_lost;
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
