#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "groups/agreement/effects.h"
#include "world.h"

namespace oxcart::rpc::simulator {

/// Sees what every member of a group does, and throws `Violation` when they break the guarantees of
/// `all_reduce`. It knows nothing of the protocol's messages.
class CommitLedger {
 public:
  /// By rank, the proposals that went into a result.
  using Result = std::vector<ReductionId>;

  /// The peers' timeout.
  static constexpr Duration kTimeout = 8s;
  /// Once all faults have healed, a group needs no longer than this to be at work again.
  static constexpr Duration kRecovery = 4s;

  explicit CommitLedger(World& world) : world_(world) {}

  void on_view_made(const View& view);
  /// A fault has begun that heals by `until`, or `kNever` if that is not yet known.
  void on_fault(TimePoint until);
  /// The fault whose end was not known has healed.
  void on_healed();

  ReductionId on_propose(const View& view, const Member& member, const std::string& key);
  void on_ticket(ReductionId id, std::uint64_t ticket);
  void on_hold(ReductionId id, Result result);
  void on_epoch_end(const View& view, const Member& member);
  /// `view` is the member's latest, which it entered at `entered_at`.
  void on_commit(ReductionId id, const View& view, TimePoint entered_at);
  void on_abort(ReductionId id, bool is_leaving);

  /// Checks what can be judged only in hindsight.
  void finish() const;

  std::uint64_t view_id_of(ReductionId id) { return std::get<0>(part_of(id).slot); }
  TimePoint healed_at() const { return healed_at_; }
  std::size_t views() const { return views_.size(); }
  std::uint64_t commits() const { return commits_; }
  /// How many results were still in doubt when their epoch ended.
  std::uint64_t in_doubt() const { return in_doubt_; }

 private:
  enum class Outcome : std::uint8_t { kOpen, kCommitted, kAborted, kGivenUp, kLeft };

  // A view's id, a key, and how many proposals with that key each member had made before.
  using Slot = std::tuple<std::uint64_t, std::string, std::uint64_t>;

  // One member's part in one reduction.
  struct Part {
    Slot slot;
    Member member;
    std::optional<std::uint64_t> ticket{};
    std::optional<Result> result{};
    TimePoint in_doubt_since = kNever;
    Outcome outcome = Outcome::kOpen;
    TimePoint ended_at{};
  };

  // What one member has done in one epoch.
  struct Progress {
    std::map<std::string, std::uint64_t> proposals;  // By key.
    std::uint64_t commits = 0;
    std::vector<ReductionId> parts;
  };

  Part& part_of(ReductionId id) { return parts_.at(static_cast<std::size_t>(id)); }
  const Part* find_part(const Slot& slot, const Member& member) const;
  const View& view_of(const Slot& slot) const;
  Part& end(ReductionId id, Outcome outcome);
  void check_agreement(const Slot& slot, const Part& committed, const Part& aborted) const;

  World& world_;
  std::vector<std::pair<TimePoint, View>> views_;
  std::vector<Part> parts_;                         // By id.
  std::map<Slot, std::vector<ReductionId>> slots_;  // The parts of each reduction.
  std::map<std::pair<std::uint64_t, std::uint64_t>, Progress> progress_;  // By view and member.
  TimePoint healed_at_{};
  bool has_open_fault_ = false;
  std::uint64_t commits_ = 0;
  std::uint64_t in_doubt_ = 0;
};

}  // namespace oxcart::rpc::simulator
