#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "topics/messages.h"

namespace oxcart {

/// A publisher's plan of where each subscriber of a topic gets large values. It does no I/O.
///
/// The first member of each host fetches for the others. With relays, the hosts form a binary tree
/// under the publisher. A host keeps its place until something fails, since each move costs a link.
class HostTree {
 public:
  static constexpr std::uint64_t kPublisher = 0;

  explicit HostTree(bool has_relays) : has_relays_(has_relays) {}

  /// The member must be new, and the host must not be `kPublisher`.
  void join(std::uint64_t member, std::uint64_t host, std::string peer);
  std::optional<std::uint64_t> host_of(std::uint64_t member) const;
  std::size_t host_count() const { return hosts_.size() - 1; }

  // For these, the member must have joined.
  void leave(std::uint64_t member);
  void on_have(const wire::Have& have);
  /// Empty while another member of its host is fetching.
  std::optional<wire::Source> route(const wire::Route& request, TimePoint now);

 private:
  struct Member {
    std::uint64_t host;
    std::string peer;
    wire::Source value{};  // The newest that it has.
  };

  struct Host {
    /// Then it is the last choice of a parent.
    bool is_suspect(TimePoint now) const {
      return now < suspect_until || failures > 0 || is_cut_off;
    }
    bool stays(TimePoint now) const { return now < stays_until || is_cut_off; }

    std::vector<std::uint64_t> members;
    std::optional<std::uint64_t> parent;
    std::optional<std::uint64_t> last_parent;
    int children = 0;
    bool is_cut_off = false;   // From relays, so its parent is the publisher.
    int failures = 0;          // Of its relays, in a row.
    TimePoint heard;           // From its first member.
    std::uint64_t offset = 0;  // What that one had of its value then.
    TimePoint placed;
    int slow_moves = 0;
    std::uint64_t last_serial = 0;
    Duration last_took{};
    TimePoint suspect_until;  // It was slow, or has failed or slowed a child.
    TimePoint stays_until;    // It is slow or relays keep failing it, and only a failure moves it.
  };

  /// Empty if its line of parents does not reach the publisher.
  std::optional<std::size_t> depth(std::uint64_t key) const;
  bool is_misplaced(std::uint64_t key, TimePoint now) const;
  bool publisher_has_room() const;
  std::uint64_t choose_parent(std::uint64_t key, TimePoint now);
  /// The publisher if there is none.
  std::uint64_t best_relay(std::uint64_t key, TimePoint now) const;
  void set_cut_off(std::uint64_t key, bool is_cut_off, TimePoint now);
  void attach(Host& host, std::uint64_t parent, TimePoint now);
  void detach(Host& host);
  void detach_children(std::uint64_t key);
  bool keeps_up_with_parent(const Host& host, std::uint64_t known, TimePoint now) const;
  void on_failure(Host& host, const wire::Route& request, TimePoint now);
  /// Whether that is long for a fetch of this value or a later one.
  bool is_slow(std::uint64_t serial, Duration took) const;
  void move_slow(std::uint64_t key, TimePoint now);

  bool has_relays_;
  std::uint64_t newest_known_ = 0;  // The highest serial that a member had when it asked.
  bool may_refill_ = false;         // The publisher has lost no child since that rose.
  std::map<std::uint64_t, Member> members_;
  std::map<std::uint64_t, Host> hosts_{{kPublisher, {}}};
};

}  // namespace oxcart
