#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "oxcart/tree/detail/bytes.h"

namespace oxcart {

struct Member {
  bool operator==(const Member&) const = default;

  std::string name;      ///< Of its peer.
  std::uint64_t id = 0;  ///< New each time that a peer joins.
};

/// Who is in a group during one epoch.
struct View {
  std::optional<std::size_t> rank_of(const Member& member) const;

  std::uint64_t epoch = 0;
  std::uint64_t id = 0;         ///< Two lives of a broker may use one epoch, but never one id.
  std::vector<Member> members;  ///< Oldest first. The first is the coordinator.
  bool is_quorate = false;      ///< Whether they are enough to work.
};

/// A member's side of membership: all that it knows, which it also tells the broker.
struct Claim {
  /// Whether this member is to move on to `next`.
  bool wants(const View& next) const { return next.epoch > view.epoch && next.rank_of(member); }
  void enter(View next);

  std::string group;
  Member member;
  std::uint64_t min_size = 1;
  View view{};
  bool is_broken = false;  ///< The member can no longer work in that view.
};

void put_view(std::string& out, const View& view);
View take_view(ByteReader& in);
void put_claim(std::string& out, const Claim& claim);
Claim take_claim(ByteReader& in);

}  // namespace oxcart
