#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <list>
#include <map>
#include <optional>
#include <vector>

#include "groups/agreement/effects.h"

namespace oxcart {

/// What an epoch leaves behind on one member.
struct UnresolvedResults {
  View view;
  std::uint64_t tickets_held;
  /// By ticket, the results that it held without knowing whether all the others did.
  std::map<std::uint64_t, ReductionId> in_doubt;
  rpc::Error error;  ///< For those that are aborted.
};

/// Decides the results that were in doubt when their epoch ended. It does no I/O.
///
/// It asks the survivors, who are the members of that epoch that are in the latest view too, and
/// commits what all of them hold. They all come to the same answer. If any member has committed a
/// result during the epoch, all hold it, so they commit it too.
class InDoubtResolver {
 public:
  /// How long it waits before it asks again a survivor whose answer was lost.
  static constexpr Duration kPauseAfterError = std::chrono::milliseconds(100);

  /// A result that is still in doubt `timeout` after its epoch ended is aborted.
  explicit InDoubtResolver(Duration timeout) : timeout_(timeout) {}

  void add(UnresolvedResults results, TimePoint now);
  /// The answer to a `Recall`: how many results this member held in that view, but for those that
  /// it knows another member to lack. Nothing if it was not in that view.
  std::optional<std::uint64_t> tickets_held(std::uint64_t view_id) const;

  /// Starts the asking over, with the survivors that are in `view`.
  void on_view(const View& view, const Member& self, TimePoint now, CommitEffects& effects);
  /// Ignores a call that is not its own.
  void on_reply(GroupCallId call, const CallOutcome& outcome, TimePoint now,
                CommitEffects& effects);
  void advance(TimePoint now, CommitEffects& effects);
  TimePoint next_deadline() const;
  /// Aborts all that is in doubt.
  void give_up(CommitEffects& effects);

 private:
  struct PastEpoch {
    std::uint64_t view_id;
    std::uint64_t tickets_held;
  };

  // A survivor that has yet to answer. It has either a call in flight, or a time for the next.
  struct Question {
    Member member;
    std::optional<GroupCallId> call{};
    TimePoint ask_at{};
  };

  struct Inquiry {
    enum class State : std::uint8_t { kAwaitingView, kAsking };

    UnresolvedResults results;  // Its `tickets_held` falls to the lowest of the answers.
    TimePoint deadline;
    State state = State::kAwaitingView;
    std::vector<Question> questions{};
  };

  void on_answer(Inquiry& inquiry, std::uint64_t tickets_held);
  static void cancel_questions(Inquiry& inquiry, CommitEffects& effects);
  static void resolve(Inquiry& inquiry, std::uint64_t held_by_all, CommitEffects& effects);

  const Duration timeout_;
  std::deque<PastEpoch> history_;
  std::list<Inquiry> inquiries_;
};

}  // namespace oxcart
