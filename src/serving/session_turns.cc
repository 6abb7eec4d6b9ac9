// How a `SessionTable` takes each session's calls and resets in order.

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "serving/function.h"
#include "serving/session_table.h"
#include "serving/worker_pool.h"

namespace oxcart {
namespace {

using Outcome = SessionTurn::Outcome;

bool is_all(const std::vector<bool>& mask) { return std::ranges::count(mask, false) == 0; }

void add_mask(std::vector<bool>& to, const std::vector<bool>& mask) {
  for (std::size_t i = 0; i < mask.size(); ++i) to[i] = to[i] || mask[i];
}

bool is_mark(const ServedSession::Waiting& waiting) {
  return !waiting.call.request && waiting.reset.empty();
}

}  // namespace

StateRows& SessionTurn::rows() const { return session_->rows; }

void SessionTurn::end() {
  SessionTable& table = session_->table;
  table.end_turn(std::move(session_), outcome_);
}

void SessionTable::call(std::unique_ptr<rpc::Request>& request,
                        const wire::SessionTrailer& trailer) {
  const bool has_room = function_.pool().has_room_for(function_, !trailer.is_alone);
  Lock lock(mutex_);
  if (function_.pool().max_queued() &&
      !lets_in(find(*request, trailer.session), *request, has_room, trailer.is_alone)) {
    return;
  }
  CallOrder::Place place;
  if (function_.pool().is_actor() && find(*request, trailer.session).is_busy) {
    const Unlock unlocked(mutex_);
    place = function_.take_place(*request);
  }
  Session& session = find(*request, trailer.session);
  if (session.is_busy) {
    session.waiting.push_back({{std::move(request), {}, std::move(place)}, trailer.is_alone});
    backed_up_.insert(&session);
    ++queued_;
    return;
  }
  if (!may_run(session, *request, trailer.is_alone)) return;
  session.is_busy = true;
  stop_idling(session);
  SessionTurn turn(session.shared_from_this());
  lock.unlock();
  function_.accept({std::move(request), std::move(turn), std::move(place)});
}

// A call that was sent while a refused one was in flight has counted on it, and must not pass it.
bool SessionTable::lets_in(Session& session, rpc::Request& request, bool has_room, bool is_alone) {
  session.is_refusing = !has_room || (session.is_refusing && !is_alone);
  if (!has_room) {
    function_.refuse_as_full(request);
  } else if (session.is_refusing) {
    function_.reject(
        request,
        {rpc::ErrorKind::kOverloaded,
         fmt::format("'{}' refused the call, since an earlier one of its session "
                     "met max_queued={}. Let the session's calls end, and then send it again",
                     function_.name(), function_.pool().max_queued().value())});
  }
  return !session.is_refusing;
}

// It is answered at once, so it holds no credit. Resets in a row are merged for that reason.
void SessionTable::reset(Session& session, std::string_view mask) {
  constexpr std::size_t kMostWaiting = 1 << 20;
  std::vector<bool> rows(mask.begin(), mask.end());
  if (rows.size() != session.rows.slots.size()) throw_malformed("a mask does not suit its session");
  if (std::ranges::count(rows, true) > 0 && !is_all(rows) && store_.has_objects()) {
    throw BatchError(
        "the state is one object for the whole session, so all its rows reset at once");
  }
  if (!session.is_busy) {
    apply_reset(session, rows);
    stop_idling(session);
    rest(session);
  } else if (!session.waiting.empty() && !session.waiting.back().reset.empty()) {
    add_mask(session.waiting.back().reset, rows);
  } else if (session.waiting.size() < kMostWaiting) {
    session.waiting.push_back({.reset = std::move(rows)});
    backed_up_.insert(&session);
  } else {
    throw rpc::Error(rpc::ErrorKind::kOverloaded, "too many calls and resets wait in the session");
  }
}

void SessionTable::apply_reset(Session& session, const std::vector<bool>& mask) {
  add_mask(session.rows.is_new, mask);
  if (!is_all(mask)) return;
  session.worst = Outcome::kAnswered;
  // The program's objects must go on a worker, and not under this lock.
  if (!session.rows.items.empty()) function_.post([old = std::exchange(session.rows.items, {})] {});
}

// A caller that has seen a call fail to start knows the state, and may go on. One that had sent
// this call by then has counted on that one.
bool SessionTable::may_run(Session& session, rpc::Request& request, bool is_alone) {
  if (session.worst == Outcome::kGivenUp && is_alone) session.worst = Outcome::kAnswered;
  if (session.worst == Outcome::kAnswered) return true;
  function_.reject(request, {rpc::ErrorKind::kSessionLost,
                             fmt::format("the state of the session of '{}' is unknown, since {}. "
                                         "Reset it, or open another",
                                         function_.name(),
                                         session.worst == Outcome::kGivenUp
                                             ? "an earlier call timed out or was cancelled"
                                             : "it could not be stored")});
  return false;
}

void SessionTable::end_turn(std::shared_ptr<Session> session, Outcome outcome) {
  const Lock lock(mutex_);
  if (session->is_closed) return;
  session->worst = std::max(session->worst, outcome);
  if (!session->waiting.empty()) {
    return function_.post([this, session = std::move(session)] { pass_turn(session); });
  }
  Session& kept = *session;
  session = nullptr;  // This must not be the last reference, which goes on a worker.
  rest(kept);
}

// For a worker, since the next call has yet to be decoded.
void SessionTable::pass_turn(const std::shared_ptr<Session>& session) {
  Lock lock(mutex_);
  if (session->is_closed) return;
  while (!session->waiting.empty()) {
    Session::Waiting next = std::move(session->waiting.front());
    session->waiting.pop_front();
    if (session->waiting.empty()) backed_up_.erase(session.get());
    if (is_mark(next)) {
      session->worst = std::max(session->worst, Outcome::kGivenUp);
    } else if (!next.call.request) {
      apply_reset(*session, next.reset);
    } else {
      --queued_;
      if (!may_run(*session, *next.call.request, next.is_alone)) continue;
      next.call.turn = SessionTurn(session);
      lock.unlock();
      return function_.accept(std::move(next.call));
    }
  }
  rest(*session);
}

void SessionTable::drop_unwanted(rpc::TimePoint now) {
  const Lock lock(mutex_);
  for (Session* session : backed_up_) {
    for (Session::Waiting& waiting : session->waiting) {
      if (!waiting.call.request || !function_.drop_if_unwanted(*waiting.call.request, now))
        continue;
      waiting.call = {};
      --queued_;
    }
    session->waiting.unique([](const auto& a, const auto& b) { return is_mark(a) && is_mark(b); });
  }
}

}  // namespace oxcart
