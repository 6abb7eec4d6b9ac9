#include "calls/open_session.h"

#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "codec/decoder.h"
#include "codec/encoder.h"
#include "oxcart/base/random.h"
#include "oxcart/session.h"
#include "state/session_messages.h"

namespace oxcart {
namespace {

using Verb = wire::SessionTrailer::Verb;

// An interrupt cancels the call.
const rpc::Message& wait_for_reply(const rpc::Future& call, Interrupt interrupt) {
  try {
    call.wait(kNever, interrupt);
  } catch (...) {
    call.cancel();
    throw;
  }
  return call.reply();
}

}  // namespace

std::shared_ptr<OpenSession> OpenSession::open(rpc::Node& node, std::string_view to,
                                               const Terms& terms, Interrupt interrupt) {
  if (terms.rows < 1) {
    throw std::invalid_argument(fmt::format("rows must be at least 1, not {}", terms.rows));
  }
  const std::uint64_t id = random_id();
  const wire::Packet request =
      wire::write(wire::OpenSession{id, static_cast<std::uint64_t>(terms.rows)});
  const rpc::Future call = node.open(to, terms.function, request.payload(), terms.timeout,
                                     interrupt, terms.priority, terms.retries);
  try {
    wait_for_reply(call, interrupt);
    return std::make_shared<OpenSession>(rpc::BoundLink(call), id, terms);
  } catch (...) {
    // The server may have opened it all the same.
    if (call.error() == nullptr || call.error()->may_have_run()) {
      OpenSession(rpc::BoundLink(call), id, terms).close();
    }
    throw;
  }
}

OpenSession::OpenSession(rpc::BoundLink link, std::uint64_t id, Terms terms)
    : link_(std::move(link)), id_(id), terms_(std::move(terms)) {}

OpenSession::~OpenSession() {
  try {
    close();
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
    // The server then keeps it until this peer is lost.
  }
}

void OpenSession::check_open() const {
  if (!is_closed_.load()) return;
  throw rpc::Error(rpc::ErrorKind::kSessionLost,
                   fmt::format("the session of '{}' was closed", terms_.function));
}

std::shared_ptr<rpc::SessionCalls> OpenSession::present_calls() {
  const Lock lock(mutex_);
  if (!calls_->is_in_doubt.load()) return calls_;
  throw rpc::Error(
      rpc::ErrorKind::kSessionLost,
      fmt::format("the state of the session of '{}' is unknown, since an earlier call timed out, "
                  "was cancelled or was lost. Reset it, or open another",
                  terms_.function));
}

rpc::Future OpenSession::submit(const Tree& arguments, Interrupt interrupt) {
  check_open();
  const std::shared_ptr<rpc::SessionCalls> calls = present_calls();
  Encoder encoder(terms_.max_message_bytes);
  rpc::Payload payload = encoder.encode(arguments, peer());
  // A call that has ended since the check may have left a doubt, and then the server must judge.
  const bool is_alone = calls->in_flight++ <= 0 && !calls->is_in_doubt.load();
  encoder.append(payload, wire::write(wire::SessionTrailer{id_, Verb::kCall, is_alone}).body);
  return send(payload, calls, /*runs_handler=*/true, interrupt);
}

rpc::Future OpenSession::send(const rpc::Payload& payload,
                              const std::shared_ptr<rpc::SessionCalls>& calls, bool runs_handler,
                              Interrupt interrupt) const {
  try {
    return link_.submit(terms_.function, payload, terms_.timeout, interrupt, terms_.priority, calls,
                        runs_handler);
  } catch (...) {
    --calls->in_flight;
    throw;
  }
}

void OpenSession::reset(const std::vector<bool>& mask, Interrupt interrupt) {
  check_open();
  if (!mask.empty() && std::ssize(mask) != terms_.rows) {
    throw std::invalid_argument(fmt::format("the mask has {} entries, but the session has {} rows",
                                            mask.size(), terms_.rows));
  }
  const bool is_whole = std::ranges::count(mask, false) == 0;
  std::shared_ptr<rpc::SessionCalls> calls =
      is_whole ? std::make_shared<rpc::SessionCalls>() : present_calls();
  std::string body = is_whole ? std::string(terms_.rows, 1) : std::string(mask.begin(), mask.end());
  body += wire::write(wire::SessionTrailer{id_, Verb::kReset}).body;
  ++calls->in_flight;
  if (is_whole) {
    const Lock lock(mutex_);
    calls_ = calls;
  }
  try {
    wait_for_reply(send({{}, body, {}}, calls, /*runs_handler=*/false, interrupt), interrupt);
  } catch (...) {
    if (is_whole) calls->is_in_doubt = true;
    throw;
  }
}

void OpenSession::close() {
  if (is_closed_.exchange(true)) return;
  link_.close(terms_.function, wire::write(wire::SessionTrailer{id_, Verb::kClose}).payload(),
              terms_.priority);
}

Tree Session::call_tree(const Tree& arguments, Interrupt interrupt) const {
  const OpenSession::Terms& terms = session_->terms();
  if (terms.check_can_wait) terms.check_can_wait();
  return decode(wait_for_reply(session_->submit(arguments, interrupt), interrupt), terms.rules);
}

TreeFuture Session::submit_tree(const Tree& arguments, Interrupt interrupt) const {
  const OpenSession::Terms& terms = session_->terms();
  return {session_->submit(arguments, interrupt), terms.rules, terms.check_can_wait, terms.function,
          terms.error_log};
}

void Session::reset_rows(const std::vector<bool>& mask, Interrupt interrupt) const {
  session_->reset(mask, interrupt);
}

void Session::close() const { session_->close(); }

const std::string& Session::peer() const { return session_->peer(); }

std::int64_t Session::rows() const { return session_->terms().rows; }

}  // namespace oxcart
