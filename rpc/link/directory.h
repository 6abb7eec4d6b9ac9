#pragma once

#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "link/glob_queue.h"
#include "link/glob_router.h"
#include "link/link.h"
#include "link/node_state.h"
#include "oxcart/base/mutex.h"
#include "oxcart/rpc/name_map.h"

namespace oxcart::rpc {

/// A node's links by name, and its globs. Any thread may use it.
class Directory {
 public:
  using Reports = std::vector<std::pair<std::shared_ptr<Destination>, Destination::SweepReport>>;

  struct Members {
    std::vector<std::string> names;
    TimePoint sought_since;
  };

  explicit Directory(std::shared_ptr<NodeState> node_state) : node_state_(std::move(node_state)) {}

  /// Adds the link if there is none. Throws for a bad name, or the reason for closing.
  std::shared_ptr<Link> link(std::string_view name);
  /// Likewise for the destination of a call. For a glob that is the best match or, for want of one,
  /// the glob's queue.
  std::shared_ptr<Destination> route(std::string_view name, const CallTerms& terms);
  /// See `GlobRouter::is_best`.
  bool is_best(const Destination& link, std::string_view pattern, std::string_view function);
  /// The matches of a name or glob that take calls now. Like a call, it keeps the glob in use.
  Members members(std::string_view pattern);
  /// Null if there is none.
  std::shared_ptr<Link> find(std::string_view name) const;
  std::vector<std::shared_ptr<Link>> links() const;
  /// The globs' queues, and then the links.
  std::vector<std::shared_ptr<Destination>> destinations() const;
  NodeStats stats() const;

  /// For the I/O thread. Hands the calls that wait under a glob to its matches, sweeps every queue
  /// and link, and forgets those that retire. A glob counts as wanted for as long as it is in use.
  Reports sweep(const Destination::SweepInput& input);

  /// Returns false if it was closed already.
  bool close(const Error& reason);
  void check_open() const;

 private:
  struct Glob {
    std::shared_ptr<GlobQueue> queue;
    GlobRouter router;
    TimePoint born = Clock::now();
    TimePoint last_used{};
    TimePoint hand_over_at = kNever;
  };

  std::shared_ptr<Link> add_link(std::string_view name) OXCART_REQUIRES(mutex_);
  Glob& find_or_add_glob(std::string_view pattern) OXCART_REQUIRES(mutex_);
  std::vector<std::shared_ptr<GlobQueue>> queues() const;
  Destination::SweepReport sweep_glob(GlobQueue& queue, const Destination::SweepInput& input);
  void forget(const std::shared_ptr<Link>& link);

  const std::shared_ptr<NodeState> node_state_;

  mutable Mutex mutex_;
  NameMap<std::shared_ptr<Link>> links_ OXCART_GUARDED_BY(mutex_);
  NameMap<Glob> globs_ OXCART_GUARDED_BY(mutex_);
  NodeStats retired_ OXCART_GUARDED_BY(mutex_);  // The sums of those that have been forgotten.
  std::optional<Error> closed_ OXCART_GUARDED_BY(mutex_);
};

}  // namespace oxcart::rpc
