#pragma once

#include <memory>
#include <utility>

#include "oxcart/rpc/request.h"
#include "serving/call_order.h"

namespace oxcart {

struct ServedSession;
struct StateRows;

/// A call's sole use of its session's state. The session's next call starts when this goes, which
/// may be on any thread and under the pool's lock.
class SessionTurn {
 public:
  /// For a call that has no session.
  SessionTurn() = default;
  explicit SessionTurn(std::shared_ptr<ServedSession> session) : session_(std::move(session)) {}
  SessionTurn(SessionTurn&& other) noexcept = default;
  SessionTurn& operator=(SessionTurn&& other) noexcept {
    std::swap(session_, other.session_);
    std::swap(outcome_, other.outcome_);
    return *this;
  }
  ~SessionTurn() {
    if (session_) end();
  }

  explicit operator bool() const { return session_ != nullptr; }
  StateRows& rows() const;

  /// Comes just before an answer. Without it, the caller is taken to have given up.
  void before_answer(const rpc::Request& request, rpc::TimePoint now) {
    if (request.wanted(now)) outcome_ = Outcome::kAnswered;
  }
  /// The call has its result, but its state could not be stored.
  void spoil() { outcome_ = Outcome::kSpoiled; }

  enum class Outcome : std::uint8_t { kAnswered, kGivenUp, kSpoiled };

 private:
  void end();

  std::shared_ptr<ServedSession> session_;
  Outcome outcome_ = Outcome::kGivenUp;
};

/// A call on its way into its function's queue.
struct Arrival {
  std::unique_ptr<rpc::Request> request;
  SessionTurn turn{};
  CallOrder::Place place{};  ///< Set if it has taken one already, while it waited elsewhere.
};

}  // namespace oxcart
