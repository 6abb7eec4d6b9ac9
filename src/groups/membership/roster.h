#pragma once

#include <chrono>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "groups/membership/view.h"
#include "oxcart/base/clock.h"

namespace oxcart {

/// A broker's side of one group's membership. It does no I/O: it takes events and the time, and
/// gives views. Nothing is saved: a broker that restarts learns the view from its members'
/// statuses, and keeps it if they all come back.
class Roster {
 public:
  /// Changes that come this close together make one epoch.
  static constexpr Duration kSettle = std::chrono::milliseconds(50);
  /// How long a new broker waits for a running group to dial it, before it founds that group anew.
  static constexpr Duration kOpenAfter = std::chrono::milliseconds(750);

  /// `grace` is how long the members of a view that it learns of have to come back. `seed` is
  /// random.
  Roster(TimePoint broker_started, Duration grace, std::uint64_t seed)
      : opens_at_(broker_started + kOpenAfter), grace_(grace), next_id_(seed) {}

  /// The member is present from now until `leave`. It replaces any other of its name.
  void join(const MemberStatus& status, TimePoint now);
  void leave(const Member& member, TimePoint now);
  /// All members but those of these names are out, until they join again.
  void keep_only(const std::set<std::string>& names, TimePoint now);
  /// Takes in a member's view, which may be newer than this roster's or in need of replacing.
  void learn(const MemberStatus& status, TimePoint now);

  /// Returns whether it has made a new view.
  bool advance(TimePoint now);
  TimePoint next_due() const;
  const View& view() const { return view_; }

 private:
  struct PresentMember {
    Member member;
    std::uint64_t min_size;
  };

  bool is_present(const Member& member) const;
  void note_change(TimePoint now);

  const TimePoint opens_at_;
  const Duration grace_;
  std::uint64_t next_id_;

  View view_;
  bool needs_new_view_ = false;
  std::vector<PresentMember> present_;  // In the order that they came.
  std::vector<Member> awaited_;         // The members of a learned view that have yet to come back.
  TimePoint awaited_until_;
  TimePoint changed_at_ = kNever;
};

}  // namespace oxcart
