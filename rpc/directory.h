#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "glob_router.h"
#include "link.h"
#include "node_state.h"
#include "oxcart/base/mutex.h"
#include "oxcart/rpc/name_map.h"

namespace oxcart::rpc {

/// A node's links by name, and by glob. Any thread may use it.
class Directory {
 public:
  using Reports = std::vector<std::pair<std::shared_ptr<Link>, Link::Report>>;

  explicit Directory(std::shared_ptr<NodeState> node_state) : node_state_(std::move(node_state)) {}

  /// Adds the link if there is none. For a glob it is the best match for the call or, for
  /// want of one, a link where calls wait. Throws for a bad name, or the reason for closing.
  std::shared_ptr<Link> get(std::string_view name, const CallTerms& terms = {});
  /// See `GlobRouter::is_best`.
  bool is_best(const Link& link, std::string_view pattern, std::string_view function);
  /// Null if there is none.
  std::shared_ptr<Link> find(std::string_view name) const;
  std::vector<std::shared_ptr<Link>> all() const;
  NodeStats stats() const;

  /// For the I/O thread. Sweeps every link, forgets those that retire, and hands the calls that
  /// wait under a glob to its matches. A glob counts as wanted for as long as it is in use.
  Reports sweep(const Link::Circumstances& circumstances);

  /// Returns false if it was closed already.
  bool close(const Error& reason);
  void check_open() const;

 private:
  struct Glob {
    std::shared_ptr<Link> waiting;
    GlobRouter router;
    TimePoint last_used{};
    TimePoint hand_over_at = kNever;
  };

  // These need the lock.
  std::shared_ptr<Link> route(std::string_view pattern, const CallTerms& terms);
  void forget(const std::shared_ptr<Link>& link);

  Link::Report sweep_glob(const std::shared_ptr<Link>& waiting,
                          const Link::Circumstances& circumstances);

  const std::shared_ptr<NodeState> node_state_;

  mutable Mutex mutex_;
  NameMap<std::shared_ptr<Link>> links_;
  NameMap<Glob> globs_;
  NodeStats retired_;
  std::optional<Error> closed_;
};

}  // namespace oxcart::rpc
