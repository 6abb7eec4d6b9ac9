#include "groups/membership/view.h"

#include <algorithm>
#include <utility>

namespace oxcart {
namespace {

void put_member(std::string& out, const Member& member) {
  put_string(out, member.name);
  put(out, member.id);
}

Member take_member(ByteReader& in) {
  return {std::string(in.take_string()), in.take<std::uint64_t>()};
}

}  // namespace

std::optional<std::size_t> View::rank_of(const Member& member) const {
  const auto found = std::ranges::find(members, member);
  return found != members.end() ? std::optional(found - members.begin()) : std::nullopt;
}

void Claim::enter(View next) {
  view = std::move(next);
  is_broken = false;
}

void put_view(std::string& out, const View& view) {
  put_count(out, view.epoch);
  put(out, view.id);
  put(out, view.is_quorate);
  put_count(out, view.members.size());
  for (const Member& member : view.members) put_member(out, member);
}

View take_view(ByteReader& in) {
  View view;
  view.epoch = in.take_count();
  view.id = in.take<std::uint64_t>();
  view.is_quorate = in.take<std::uint8_t>() != 0;
  for (std::uint64_t left = in.take_length(); left > 0; --left) {
    view.members.push_back(take_member(in));
  }
  return view;
}

void put_claim(std::string& out, const Claim& claim) {
  put_string(out, claim.group);
  put_member(out, claim.member);
  put_count(out, claim.min_size);
  put_view(out, claim.view);
  put(out, claim.is_broken);
}

Claim take_claim(ByteReader& in) {
  return {std::string(in.take_string()), take_member(in), in.take_count(), take_view(in),
          in.take<std::uint8_t>() != 0};
}

}  // namespace oxcart
