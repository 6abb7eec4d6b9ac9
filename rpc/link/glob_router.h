#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "link/link.h"
#include "oxcart/rpc/name_map.h"
#include "protocol/replica_choice.h"

namespace oxcart::rpc {

/// Picks among the links that match one glob. The directory's lock guards it.
class GlobRouter {
 public:
  using Avoided = std::span<const Destination* const>;

  struct Pick {
    std::shared_ptr<Link> link;  ///< Null if no match takes calls.
    /// The call should wait a moment, so that a burst is not spread over replicas before their
    /// first answers show which of them work.
    bool is_early = false;
    bool has_other_matches = false;
  };

  void add(std::shared_ptr<Link> match) { matches_.push_back(std::move(match)); }
  void remove(const std::shared_ptr<Link>& match) { std::erase(matches_, match); }

  Pick pick(std::string_view function, CallMode mode, TimePoint now, Avoided avoided = {});
  /// Whether a caller that waits for credit at `link` should stay there.
  bool is_best(const Destination& link, std::string_view function, CallMode mode, TimePoint now);
  /// The names of the matches that take calls.
  std::vector<std::string> members(TimePoint now) const;

 private:
  // Each function has its own, or a caller that alternates two would keep each to one match.
  struct Turn {
    std::size_t next = 0;  // Where the search starts, so that equals take turns.
    TimePoint warm_at{};
  };

  /// The search starts at `first`, and the choice's index is in `matches_`.
  std::optional<ReplicaChoice> choose(std::size_t first, std::string_view function, CallMode mode,
                                      TimePoint now, Avoided avoided = {});
  Turn& turn_of(std::string_view function, CallMode mode, TimePoint now);

  std::vector<std::shared_ptr<Link>> matches_;
  NameMap<Turn> turns_;
  Turn shared_turn_;  // For the functions that `turns_` has no room for.
  // Kept for their capacity.
  std::vector<Replica> replicas_;
  std::vector<std::size_t> indices_;
};

}  // namespace oxcart::rpc
