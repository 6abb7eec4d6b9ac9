// How sessions open and end. session_turns.cc has what happens in between.

#include "serving/session_table.h"

#include <fmt/format.h>

#include <stdexcept>
#include <utility>

#include "serving/function.h"
#include "serving/worker_pool.h"

namespace oxcart {
namespace {

const State& valid_state(const Function& function) {
  const State& state = function.options().state.value();
  if (state.max_sessions < 1) throw std::invalid_argument("max_sessions must be at least 1");
  if (state.idle && *state.idle <= rpc::Duration::zero()) {
    throw std::invalid_argument("idle must be positive");
  }
  return state;
}

}  // namespace

SessionTable::SessionTable(Function& function)
    : function_(function),
      options_(valid_state(function)),
      store_(options_, function.options().batch.has_value(), function.state_device()) {}

void SessionTable::receive(std::unique_ptr<rpc::Request> request) {
  using Verb = wire::SessionTrailer::Verb;
  bool is_call = false;
  const auto refuse = [&](const rpc::Error& error) {
    if (!request) return;
    if (!is_call) function_.meter().count_call();  // So that its error has a call to belong to.
    function_.reject(*request, error);
  };
  try {
    if (request->mode() == rpc::CallMode::kOpen) return open(request);
    const auto trailer = wire::SessionTrailer::take(request->message());
    if (trailer.verb == Verb::kCall) {
      is_call = true;
      function_.meter().count_call();
      return call(request, trailer);
    }
    const Lock lock(mutex_);
    if (trailer.verb == Verb::kReset) {
      reset(find(*request, trailer.session), request->message().body);
    } else if (Session* const session = look_up(*request, trailer.session)) {
      end(*session, EndReason::kClosed);
    }
    request->reply({});
  } catch (const rpc::Error& error) {
    refuse(error);
  } catch (...) {
    refuse(current_error(false));
  }
}

void SessionTable::open(std::unique_ptr<rpc::Request>& request) {
  const auto terms = wire::read_reply<wire::OpenSession>(request->message());
  check_rows(terms.rows);
  close_idle(request->arrival());
  const Lock lock(mutex_);
  if (count_ < options_.max_sessions) return grant({std::move(request), terms});
  if (openings_.size() < ending_) return openings_.push_back({std::move(request), terms});
  throw rpc::Error(
      rpc::ErrorKind::kOverloaded,
      fmt::format("'{}' has its max_sessions, {}, open", function_.name(), options_.max_sessions));
}

void SessionTable::check_rows(std::uint64_t rows) const {
  if (rows == 0) throw_malformed("a session has no rows");
  if (rows == 1) return;
  const std::optional<Batching>& batch = function_.options().batch;
  if (!batch || batch->mode != JoinMode::kCat) {
    throw BatchError(fmt::format(R"(a session of '{}' has one row, since its mode is not "cat")",
                                 function_.name()));
  }
  if (std::cmp_greater(rows, batch->max_size)) {
    throw BatchError(
        fmt::format("a session of {} rows cannot fit a batch of '{}', whose max_size is {}", rows,
                    function_.name(), batch->max_size));
  }
}

// A request that is still wanted here comes before its caller's departure.
void SessionTable::grant(const Opening& opening) {
  rpc::Request& request = *opening.request;
  if (!request.wanted(rpc::Clock::now())) return request.drop();
  if (is_draining_) {
    return request.fail({rpc::ErrorKind::kNoSuchFunction,
                         fmt::format("'{}' opens no more sessions", function_.name())});
  }
  std::shared_ptr<Session>& session = sessions_[request.caller_life()][opening.terms.session];
  if (session) return request.fail({rpc::ErrorKind::kOther, "the session is open already"});
  std::vector<std::int64_t> slots(opening.terms.rows);
  for (std::int64_t& slot : slots) slot = slots_.take();
  session = std::make_shared<Session>(*this, request.caller_life(), opening.terms.session,
                                      StateRows(std::move(slots)));
  ++count_;
  function_.meter().count_session();
  rest(*session);
  request.reply({});
}

SessionTable::Session* SessionTable::look_up(const rpc::Request& request, std::uint64_t id) {
  if (const auto caller = sessions_.find(request.caller_life()); caller != sessions_.end()) {
    const auto found = caller->second.find(id);
    if (found != caller->second.end() && !found->second->ending) return found->second.get();
  }
  return nullptr;
}

SessionTable::Session& SessionTable::find(const rpc::Request& request, std::uint64_t id) {
  if (Session* const session = look_up(request, id)) return *session;
  throw rpc::Error(
      rpc::ErrorKind::kSessionLost,
      fmt::format("the session of '{}' is lost: {}its function was undefined", function_.name(),
                  options_.idle ? "it was idle for too long, or " : ""));
}

void SessionTable::rest(Session& session) {
  session.is_busy = false;
  if (session.ending) return close(session);
  if (!options_.idle) return;
  session.idle_since = rpc::Clock::now();
  session.idle_entry = idle_.insert(idle_.end(), &session);
  if (idle_.size() == 1) function_.pool().wake();
}

void SessionTable::stop_idling(Session& session) {
  if (session.idle_entry) idle_.erase(*session.idle_entry);
  session.idle_entry.reset();
}

void SessionTable::close_idle(rpc::TimePoint now) {
  if (!options_.idle) return;
  const Lock lock(mutex_);
  while (!idle_.empty() && now - idle_.front()->idle_since >= *options_.idle) {
    end(*idle_.front(), EndReason::kIdle);
  }
}

rpc::TimePoint SessionTable::next_due() const {
  if (!options_.idle) return rpc::kNever;
  const Lock lock(mutex_);
  return idle_.empty() ? rpc::kNever : rpc::after(idle_.front()->idle_since, *options_.idle);
}

void SessionTable::on_departed(rpc::CallerLife caller) {
  const Lock lock(mutex_);
  const auto found = sessions_.find(caller);
  if (found == sessions_.end()) return;
  std::vector<Session*> lost;
  for (const auto& [id, session] : found->second) lost.push_back(session.get());
  for (Session* session : lost) end(*session, EndReason::kLost);
}

void SessionTable::drain() {
  const Lock lock(mutex_);
  is_draining_ = true;
  for (Session* session : all()) end(*session, EndReason::kUndefined);
}

// A session that is busy closes too, since its call may outlast the workers.
void SessionTable::fail_all(const rpc::Error& error) {
  drain();
  const Lock lock(mutex_);
  for (const Opening& opening : std::exchange(openings_, {})) opening.request->fail(error);
  for (Session* session : all()) {
    for (const Session::Waiting& waiting : std::exchange(session->waiting, {})) {
      if (waiting.call.request) function_.reject(*waiting.call.request, error);
    }
    close(*session);
  }
  backed_up_.clear();
  queued_ = 0;
}

void SessionTable::end(Session& session, EndReason reason) {
  if (session.ending) return;
  session.ending = reason;
  ++ending_;
  stop_idling(session);
  if (!session.is_busy) close(session);
}

void SessionTable::close(Session& session) {
  session.is_closed = true;
  function_.meter().count_session_end(session.ending.value());
  const auto caller = sessions_.find(session.caller);
  std::shared_ptr<Session> last = std::move(caller->second.extract(session.id).mapped());
  if (caller->second.empty()) sessions_.erase(caller);
  function_.post([this, last = std::move(last)] { release(*last); });
}

// For a worker.
void SessionTable::release(const Session& session) {
  function_.run_on_close(options_.on_close, session.rows.slots, session.ending.value());
  const Lock lock(mutex_);
  for (const std::int64_t slot : session.rows.slots) slots_.give_back(slot);
  --count_;
  --ending_;
  for (; !openings_.empty() && count_ < options_.max_sessions; openings_.pop_front()) {
    grant(openings_.front());
  }
}

std::vector<SessionTable::Session*> SessionTable::all() const {
  std::vector<Session*> found;
  for (const auto& [caller, own] : sessions_) {
    for (const auto& [id, session] : own) found.push_back(session.get());
  }
  return found;
}

std::size_t SessionTable::queued() const {
  const Lock lock(mutex_);
  return queued_;
}

bool SessionTable::is_empty() const {
  const Lock lock(mutex_);
  return count_ == 0;
}

}  // namespace oxcart
