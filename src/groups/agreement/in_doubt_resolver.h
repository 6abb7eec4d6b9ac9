#pragma once

#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <string>
#include <utility>

#include "groups/epoch_handle.h"

namespace oxcart {

/// Settles the results that a member held when their epoch ended, before it learned whether all
/// the others did. It asks those who are in a later view too, and hands over what all of them hold.
/// They come to the same answer, and it is the answer of any member that had acted on a result.
///
/// It is used on the strand only, and must outlive that.
class InDoubtResolver {
 public:
  InDoubtResolver(const PeerContext& peer_context, Strand& strand, std::string resident)
      : peer_context_(peer_context), strand_(strand), resident_(std::move(resident)) {}

  void add(const View& view, EpochHandle::Remains remains);
  /// How many results this member held in the view of that id.
  std::uint64_t tickets_held(std::uint64_t view) const;
  void on_view(const View& view);
  /// Fails those that have waited for the peer's timeout.
  void expire(rpc::TimePoint now);

 private:
  struct Doubt {
    void settle(std::uint64_t held_by_all);

    View view;
    EpochHandle::Remains remains;
    rpc::TimePoint deadline;
  };

  void ask(const std::shared_ptr<Doubt>& doubt, const View& later);

  const PeerContext& peer_context_;
  Strand& strand_;
  const std::string resident_;
  std::deque<std::pair<std::uint64_t, std::uint64_t>> history_;  // View id and tickets held.
  std::list<std::shared_ptr<Doubt>> in_doubt_;
};

}  // namespace oxcart
