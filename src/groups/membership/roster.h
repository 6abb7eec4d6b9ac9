#pragma once

#include <chrono>
#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "groups/membership/view.h"
#include "oxcart/rpc/clock.h"

namespace oxcart {

/// A broker's side of one group's membership. It does no I/O: it takes events and the time, and
/// gives views. It stores nothing either. A broker that restarts learns the view from the members'
/// claims, and keeps it if they all come back.
class Roster {
 public:
  /// Changes that come this close together make one epoch.
  static constexpr rpc::Duration kSettle = std::chrono::milliseconds(50);
  /// A new broker leaves so long for running groups to dial it, before it founds one.
  static constexpr rpc::Duration kOpenAfter = std::chrono::milliseconds(750);

  /// `grace` is how long the members of a claimed view have to come back. `seed` is random.
  Roster(rpc::TimePoint broker_started, rpc::Duration grace, std::uint64_t seed)
      : opens_at_(broker_started + kOpenAfter), grace_(grace), next_id_(seed) {}

  /// The member is present from now until `leave`. It replaces any other of its name.
  void attend(const Claim& claim, rpc::TimePoint now);
  void leave(const Member& member, rpc::TimePoint now);
  /// All members but those of these names are out, until they attend again.
  void keep_only(const std::set<std::string>& names, rpc::TimePoint now);
  void learn(const Claim& claim, rpc::TimePoint now);

  /// Returns whether it has made a new view.
  bool advance(rpc::TimePoint now);
  rpc::TimePoint next_due() const;
  const View& view() const { return view_; }

 private:
  struct Attendee {
    Member member;
    std::uint64_t min_size;
  };

  bool is_present(const Member& member) const;
  void note_change(rpc::TimePoint now);

  const rpc::TimePoint opens_at_;
  const rpc::Duration grace_;
  std::uint64_t next_id_;

  View view_;
  bool is_broken_ = false;
  std::vector<Attendee> attendees_;  // In the order that they came.
  std::vector<Member> awaited_;
  rpc::TimePoint awaited_until_;
  rpc::TimePoint changed_at_ = rpc::kNever;
};

}  // namespace oxcart
