#include "oxcart/detail/tree_future.h"

#include <atomic>
#include <string>

#include "codec/decoder.h"
#include "oxcart/rpc/recycling.h"
#include "runtime/error_log.h"
#include "runtime/promise.h"
#include "serving/function.h"

namespace oxcart {

namespace {

// A lost link has a message of its own, and the others come of cancelling or closing.
bool is_worth_logging(const rpc::Error* error) {
  using enum rpc::ErrorKind;
  return error != nullptr && error->kind() != kCancelled && error->kind() != kPeerLost &&
         error->kind() != kOther;
}

}  // namespace

struct TreeFuture::Call {
  Call(rpc::Future future, DecodeRules rules, std::shared_ptr<const Function> local,
       std::string_view function, std::shared_ptr<ErrorLog> log)
      : future(std::move(future)),
        rules(rules),
        local(std::move(local)),
        function(function),
        log(std::move(log)) {}

  ~Call() {
    if (is_read.load(std::memory_order_relaxed) || log->is_inherited()) return;
    future.on_done([future = future, function = std::move(function), log = std::move(log)] {
      if (!is_worth_logging(future.error())) return;
      log->log_unread(function, *future.error(), rpc::Clock::now());
    });
  }

  const rpc::Future future;
  const DecodeRules rules;
  const std::shared_ptr<const Function> local;
  std::string function;
  std::shared_ptr<ErrorLog> log;
  std::atomic<bool> is_read{false};
};

TreeFuture::TreeFuture(rpc::Future call, DecodeRules rules, std::shared_ptr<const Function> local,
                       std::string_view function, std::shared_ptr<ErrorLog> log)
    : call_(rpc::make_recycled<Call>(std::move(call), rules, std::move(local), function,
                                     std::move(log))) {}

bool TreeFuture::done() const { return call_ ? call_->future.done() : promise_->done(); }

bool TreeFuture::wait(rpc::TimePoint until, rpc::Interrupt interrupt) const {
  if (!call_) return promise_->wait(until, interrupt);
  if (call_->local && !done() && until > rpc::Clock::now()) call_->local->check_can_wait();
  return call_->future.wait(until, interrupt);
}

bool TreeFuture::cancel() const { return call_ && call_->future.cancel(); }

bool TreeFuture::cancelled() const {
  return call_ && done() && call_->future.error() != nullptr &&
         call_->future.error()->kind() == rpc::ErrorKind::kCancelled;
}

void TreeFuture::on_done(std::function<void()> callback) const {
  if (call_) return call_->future.on_done(std::move(callback));
  promise_->on_done(std::move(callback));
}

Tree TreeFuture::result() const {
  wait();
  if (call_) {
    call_->is_read.store(true, std::memory_order_relaxed);
    return decode(call_->future.reply(), call_->rules);
  }
  if (promise_->thrown()) std::rethrow_exception(promise_->thrown());
  if (const auto* error = std::get_if<rpc::Error>(&promise_->outcome())) throw rpc::Error(*error);
  return std::get<Tree>(promise_->outcome());
}

}  // namespace oxcart
