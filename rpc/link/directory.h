#pragma once

#include <cstdint>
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

  struct Route {
    enum Kind : std::uint8_t { kNamedLink, kBestMatch, kQueue };

    std::shared_ptr<Destination> destination;
    Kind kind;
    bool has_other_matches = false;
  };

  struct Members {
    std::vector<std::string> names;
    std::optional<TimePoint> sought_since;  ///< Unset for a name, or a supervised group.
  };

  explicit Directory(std::shared_ptr<NodeState> node_state) : node_state_(std::move(node_state)) {}

  /// Adds the link if there is none. Throws for a bad name, or the reason for closing.
  std::shared_ptr<Link> link(std::string_view name);
  /// Likewise for the destination of a call. One to a glob is routed, and so is one to a name if
  /// it `has_retries` or its supervisor says so.
  Route route(std::string_view name, const CallTerms& terms, bool has_retries);
  /// Gives a routed call to another match or, if it `may_wait`, to the queue. Returns whether it
  /// has.
  bool reroute(std::string_view name, OutgoingCalls::Unsent& call, GlobRouter::Avoided avoided,
               bool may_wait);
  /// See `GlobRouter::is_best`.
  bool is_best(const Destination& link, std::string_view pattern, const CallTerms& terms);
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

  /// Ends the calls to a supervised peer or group, and refuses later ones with `reason`.
  void end_supervised(std::string_view name, const Error& reason);
  /// Returns false if it was closed already.
  bool close(const Error& reason);
  void check_open() const;

 private:
  struct Glob {
    std::shared_ptr<GlobQueue> queue;
    GlobRouter router;
    bool is_search =
        false;  // Its matches are not known beforehand, as a name's or a supervised group's are.
    TimePoint born = Clock::now();
    TimePoint last_used{};
    TimePoint hand_over_at = kNever;
  };

  std::shared_ptr<Link> add_link(std::string_view name) OXCART_REQUIRES(mutex_);
  Glob& use_glob(std::string_view pattern) OXCART_REQUIRES(mutex_);
  bool is_match(const std::string& pattern, const std::string& name) const;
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
