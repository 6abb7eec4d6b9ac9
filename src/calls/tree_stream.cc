#include <atomic>
#include <utility>

#include "codec/decoder.h"
#include "oxcart/stream.h"

namespace oxcart {

struct TreeStream::Reader {
  Reader(rpc::ItemReader reader, DecodeRules decode_rules, std::function<void()> check)
      : items(std::move(reader)), rules(decode_rules), check_can_wait(std::move(check)) {}
  Reader(const Reader&) = delete;
  Reader& operator=(const Reader&) = delete;
  ~Reader() { items.close(); }

  const rpc::ItemReader items;
  const DecodeRules rules;
  const std::function<void()> check_can_wait;
  std::atomic<bool> is_over{false};  // It was closed, or its end has been read.
};

TreeStream::TreeStream(rpc::ItemReader reader, DecodeRules rules,
                       std::function<void()> check_can_wait)
    : reader_(std::make_shared<Reader>(std::move(reader), rules, std::move(check_can_wait))) {}

void TreeStream::wait(Interrupt interrupt) const {
  if (reader_->check_can_wait && !reader_->items.is_ready()) reader_->check_can_wait();
  reader_->items.wait(interrupt);
}

void TreeStream::on_ready(std::function<void()> callback) const {
  reader_->items.on_ready(std::move(callback));
}

void TreeStream::stop_waiting() const { reader_->items.stop_waiting(); }

bool TreeStream::try_next(std::optional<Tree>& item) const {
  const rpc::ItemReader& items = reader_->items;
  std::optional<rpc::Message> message = items.take();
  if (!message) {
    if (!items.call().done()) return false;
    message = items.take();  // It may have come just before the end.
  }
  if (message) {
    item = decode(*message, reader_->rules);
    return true;
  }
  const rpc::Error* const error = items.call().error();
  // A stream that was cut short must not look complete to a reader that tries again.
  const bool is_repeated = error != nullptr && error->kind() != rpc::ErrorKind::kRemote;
  const bool was_over = is_repeated ? reader_->is_over.load() : reader_->is_over.exchange(true);
  if (!was_over && error != nullptr) throw rpc::Error(*error);
  item.reset();
  return true;
}

void TreeStream::close() const {
  reader_->is_over = true;
  reader_->items.close();
}

}  // namespace oxcart
