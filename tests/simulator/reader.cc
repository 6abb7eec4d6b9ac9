#include "reader.h"

#include <utility>

namespace oxcart::rpc::simulator {

FakeReader::FakeReader(Process& process, std::shared_ptr<FakeCall> call)
    : process_(process), call_(std::move(call)) {
  if (process_.world.random.one_in(2)) rest();
}

bool FakeReader::step() {
  while (process_.world.now >= rests_until_) {
    if (call_->items.empty()) {
      if (call_->record->has_ended) return false;
      if (!std::exchange(is_waiting_, true)) begin_wait();
      return true;
    }
    take();
  }
  process_.host.wake_by(rests_until_);
  return true;
}

void FakeReader::rest() {
  rests_until_ = process_.world.now + process_.world.random.up_to(call_->record->read_pause);
}

void FakeReader::take() {
  Ledger::on_item_taken(*call_->record, call_->items.front());
  unreported_ += item_cost(message_bytes(call_->items.front()));
  call_->items.pop_front();
  ++taken_;
  is_waiting_ = false;
  const std::shared_ptr<FakeLink> link = call_->link.lock();
  if (link && unreported_ >= kItemWindow / 4) {
    link->protocol().outgoing().on_items_read(call_->id, std::exchange(unreported_, 0));
  }
  if (process_.world.random.one_in(call_->record->items.size() / 2 + 1)) rest();
}

void FakeReader::begin_wait() {
  Record& record = *call_->record;
  record.deadline = after(process_.world.now, record.timeout);
  const std::shared_ptr<FakeLink> link = call_->link.lock();
  require(link && link->protocol().outgoing().await_item(call_->id, taken_, record.deadline),
          "call {} is nowhere, but has not ended", record.number);
  process_.sweep_by(record.deadline);
}

}  // namespace oxcart::rpc::simulator
