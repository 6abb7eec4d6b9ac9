#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "oxcart/group.h"

namespace oxcart {

/// The members of a group during one epoch, as a `Backend` sees them. Any thread may use it.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual std::size_t rank() const = 0;
  virtual std::size_t size() const = 0;
  /// Every rank but this member's.
  std::vector<std::size_t> others() const {
    std::vector<std::size_t> ranks;
    for (std::size_t each = 0; each < size(); ++each) {
      if (each != rank()) ranks.push_back(each);
    }
    return ranks;
  }
  /// The IP address at which the others reach this host.
  virtual std::string host() const = 0;
  virtual bool is_over() const = 0;
  /// False beside a member of the first release. It is known once this member has had a ticket.
  virtual bool is_extended() const = 0;
  /// Whether the backend "auto" means Gloo. It does across hosts if every peer is `insecure` and
  /// has torch, and beside a member of the first release, for which it always does. All members
  /// agree on it.
  virtual bool defaults_to_gloo() const = 0;

  /// A member takes each `label` once.
  virtual void send(std::span<const std::size_t> ranks, std::string_view label,
                    const Tree& tree) = 0;
  /// It fails with `kGroupChanged` when the epoch ends.
  virtual TreeFuture receive(std::string_view label) = 0;
};

/// Reduces over something other than the peers' links. There is one for each epoch, with a thread
/// to itself. Nobody waits for that thread once the epoch is over, so it may be stuck for a while.
class Backend {
 public:
  virtual ~Backend() = default;
  /// Reduces `flat` in place, or returns false to leave it to the peers' links. `op` is never
  /// `kMean`. An exception ends the epoch. Unless it is `kGroupChanged`, or a member has been lost,
  /// the members get it as their error.
  virtual bool reduce(const Array& flat, ReduceOp op) = 0;
};

/// `GroupOptions`, and the way that the group reduces.
struct GroupSetup {
  std::string broker = "broker";
  std::size_t min_size = 1;
  /// Members must agree on it.
  std::string backend_name = "oxcart";
  /// A member that has no torch keeps the backend "auto" from meaning Gloo.
  bool can_use_gloo = true;
  /// It may give null.
  std::function<std::unique_ptr<Backend>(std::shared_ptr<Communicator>)> make_backend{};
};

}  // namespace oxcart
