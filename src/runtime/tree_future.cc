#include "oxcart/detail/tree_future.h"

#include <atomic>
#include <string>
#include <utility>

#include "codec/decoder.h"
#include "oxcart/rpc/recycling.h"
#include "runtime/error_log.h"
#include "runtime/promise.h"

namespace oxcart {
namespace {

// A lost link has a message of its own, and the others come of cancelling or closing.
bool is_worth_logging(const rpc::Error* error) {
  using enum rpc::ErrorKind;
  return error != nullptr && error->kind() != kCancelled && error->kind() != kPeerLost &&
         error->kind() != kOther;
}

}  // namespace

// What it takes to read a call's reply. It goes with the last copy of the future, even while the
// call is in flight, which is how an error that nobody will read is noticed.
struct TreeFuture::ReplyReader {
  ReplyReader(rpc::Future call, DecodeRules rules, std::function<void()> check_can_wait,
              std::string_view function, std::shared_ptr<ErrorLog> log)
      : call(std::move(call)),
        rules(rules),
        check_can_wait(std::move(check_can_wait)),
        function(function),
        log(std::move(log)) {}

  ~ReplyReader() {
    if (is_read.load(std::memory_order_relaxed) || log->is_inherited()) return;
    call.on_done([call = call, function = std::move(function), log = std::move(log)] {
      if (is_worth_logging(call.error())) log->log_unread(function, *call.error(), Clock::now());
    });
  }

  const rpc::Future call;
  const DecodeRules rules;
  const std::function<void()> check_can_wait;
  std::string function;
  std::shared_ptr<ErrorLog> log;
  std::atomic<bool> is_read{false};
};

TreeFuture::TreeFuture(rpc::Future call, DecodeRules rules, std::function<void()> check_can_wait,
                       std::string_view function, std::shared_ptr<ErrorLog> log) {
  const auto reader = rpc::make_recycled<ReplyReader>(
      std::move(call), rules, std::move(check_can_wait), function, std::move(log));
  state_ = {reader, &reader->call.state()};
  reader_ = reader.get();
}

TreeFuture::TreeFuture(std::shared_ptr<Promise> promise) : state_(std::move(promise)) {}

bool TreeFuture::done() const { return state_->done(); }

bool TreeFuture::wait(TimePoint until, Interrupt interrupt) const {
  if (done()) return true;
  if (reader_ != nullptr && reader_->check_can_wait && until > Clock::now()) {
    reader_->check_can_wait();
  }
  return state_->wait(until, interrupt);
}

bool TreeFuture::cancel() const { return state_->cancel(); }

const rpc::Error* TreeFuture::call_error() const {
  return reader_ != nullptr && done() ? reader_->call.error() : nullptr;
}

bool TreeFuture::cancelled() const {
  const rpc::Error* const error = call_error();
  return error != nullptr && error->kind() == rpc::ErrorKind::kCancelled;
}

void TreeFuture::on_done(std::function<void()> callback) const {
  state_->on_done(std::move(callback));
}

Tree TreeFuture::result(Deadline until) const {
  if (!wait(until.time, until.interrupt)) {
    throw rpc::Error(rpc::ErrorKind::kTimeout, "no result came in time; the call goes on", true);
  }
  if (reader_ == nullptr) return static_cast<const Promise&>(*state_).result();
  reader_->is_read.store(true, std::memory_order_relaxed);
  return decode(reader_->call.reply(), reader_->rules);
}

}  // namespace oxcart
