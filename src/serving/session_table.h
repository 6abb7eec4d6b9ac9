#pragma once

#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "oxcart/base/mutex.h"
#include "serving/arrival.h"
#include "state/session_messages.h"
#include "state/slot_pool.h"
#include "state/state_store.h"

namespace oxcart {

class Function;
class SessionTable;

/// The table's lock guards it, but for `rows`, which belongs to whoever has the turn.
struct ServedSession : std::enable_shared_from_this<ServedSession> {
  /// A call or a reset that came during a turn. With neither, it marks a call that was given up.
  struct Waiting {
    Arrival call{};
    bool is_alone = false;
    std::vector<bool> reset{};
  };

  ServedSession(SessionTable& owner, rpc::CallerLife life, std::uint64_t number, StateRows taken)
      : table(owner), caller(life), id(number), rows(std::move(taken)) {}

  SessionTable& table;
  const rpc::CallerLife caller;
  const std::uint64_t id;
  StateRows rows;
  std::list<Waiting> waiting;
  bool is_busy = false;  ///< A call has the turn, or a worker is about to pass it on.
  /// Unless it is `kAnswered`, later calls may be refused until a reset.
  SessionTurn::Outcome worst = SessionTurn::Outcome::kAnswered;
  bool is_refusing = false;         ///< Its last call was refused, for `max_queued`.
  std::optional<EndReason> ending;  ///< It closes once it is not busy.
  bool is_closed = false;
  rpc::TimePoint idle_since;
  std::optional<std::list<ServedSession*>::iterator> idle_entry;
};

/// A function's sessions. It passes each session's calls to the function one at a time, so they
/// keep their order, and no two share a batch. Its lock comes after the pool's.
class SessionTable {
 public:
  /// Throws `std::invalid_argument` if the function's `State` is unfit.
  explicit SessionTable(Function& function);

  StateStore& store() { return store_; }

  /// For the thread that reads the links. It takes the requests that open or are in a session.
  void receive(std::unique_ptr<rpc::Request> request);
  void end_turn(std::shared_ptr<ServedSession> session, SessionTurn::Outcome outcome);

  // These may be called under the pool's lock.

  void close_idle(rpc::TimePoint now);
  /// When `close_idle` is next needed.
  rpc::TimePoint next_due() const;
  void on_departed(rpc::CallerLife caller);
  void drop_unwanted(rpc::TimePoint now);
  /// Each session ends after the calls that it has been sent.
  void drain();
  void fail_all(const rpc::Error& error);
  /// The calls that wait for their session's turn.
  std::size_t queued() const;
  /// Whether every session has been closed, and its `on_close` has run.
  bool is_empty() const;

 private:
  using Session = ServedSession;

  struct Opening {
    std::unique_ptr<rpc::Request> request;
    wire::OpenSession terms;
  };

  void open(std::unique_ptr<rpc::Request>& request);
  void check_rows(std::uint64_t rows) const;
  void grant(const Opening& opening) OXCART_REQUIRES(mutex_);
  /// Null unless the session is open.
  Session* look_up(const rpc::Request& request, std::uint64_t id) OXCART_REQUIRES(mutex_);
  /// Throws `kSessionLost` in that case.
  Session& find(const rpc::Request& request, std::uint64_t id) OXCART_REQUIRES(mutex_);
  void call(std::unique_ptr<rpc::Request>& request, const wire::SessionTrailer& trailer);
  /// Returns whether `max_queued` lets the call in. If not, it has been answered.
  bool lets_in(Session& session, rpc::Request& request, bool has_room, bool is_alone)
      OXCART_REQUIRES(mutex_);
  void reset(Session& session, std::string_view mask) OXCART_REQUIRES(mutex_);
  void apply_reset(Session& session, const std::vector<bool>& mask) OXCART_REQUIRES(mutex_);
  /// Returns whether the call may run. If not, it has been answered.
  bool may_run(Session& session, rpc::Request& request, bool is_alone) OXCART_REQUIRES(mutex_);
  void pass_turn(const std::shared_ptr<Session>& session);
  void rest(Session& session) OXCART_REQUIRES(mutex_);
  void stop_idling(Session& session) OXCART_REQUIRES(mutex_);
  void end(Session& session, EndReason reason) OXCART_REQUIRES(mutex_);
  void close(Session& session) OXCART_REQUIRES(mutex_);
  void release(const Session& session);
  std::vector<Session*> all() const OXCART_REQUIRES(mutex_);

  Function& function_;
  const State& options_;
  StateStore store_;

  mutable Mutex mutex_;
  std::map<rpc::CallerLife, std::unordered_map<std::uint64_t, std::shared_ptr<Session>>> sessions_
      OXCART_GUARDED_BY(mutex_);
  std::unordered_set<Session*> backed_up_ OXCART_GUARDED_BY(mutex_);  // Those with `waiting`.
  std::list<Session*> idle_ OXCART_GUARDED_BY(mutex_);  // The longest idle first, if `idle` is set.
  std::list<Opening> openings_ OXCART_GUARDED_BY(mutex_);  // They wait for ending sessions' slots.
  SlotPool slots_ OXCART_GUARDED_BY(mutex_);
  std::size_t count_ OXCART_GUARDED_BY(mutex_) = 0;   // Of the sessions that hold slots.
  std::size_t ending_ OXCART_GUARDED_BY(mutex_) = 0;  // Of those, the ones that are ending.
  std::size_t queued_ OXCART_GUARDED_BY(mutex_) = 0;
  bool is_draining_ OXCART_GUARDED_BY(mutex_) = false;
};

}  // namespace oxcart
