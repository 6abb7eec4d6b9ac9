#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace oxcart {

struct Member {
  static void fields(auto& self, auto& io) { io.string(self.name).fixed(self.id); }
  bool operator==(const Member&) const = default;

  std::string name;      ///< The name of its peer.
  std::uint64_t id = 0;  ///< It is new each time that a peer joins.
};

/// Who is in a group during one epoch.
struct View {
  static void fields(auto& self, auto& io) {
    io.count(self.epoch).fixed(self.id).flag(self.is_quorate).list(self.members);
  }
  std::optional<std::size_t> rank_of(const Member& member) const;

  std::uint64_t epoch = 0;
  std::uint64_t id = 0;         ///< A restarted broker may use an epoch again, but never an id.
  std::vector<Member> members;  ///< Oldest first. The first is the coordinator.
  bool is_quorate = false;      ///< Whether the group has its `min_size`.
};

/// Says who has left and who has joined, for logs and errors.
std::string describe_change(const View& before, const View& after);

/// All that a member knows of its membership. Each of its calls to the broker carries this.
struct MemberStatus {
  static void fields(auto& self, auto& io) {
    io.string(self.group).record(self.member).count(self.min_size);
    io.record(self.view).flag(self.needs_new_view);
  }
  /// Whether this member is to move on to `next`.
  bool wants(const View& next) const { return next.epoch > view.epoch && next.rank_of(member); }
  void enter(View next);

  std::string group;
  Member member;
  std::uint64_t min_size = 1;
  View view{};
  bool needs_new_view = false;  ///< The epoch of `view` has ended for this member.
};

}  // namespace oxcart
