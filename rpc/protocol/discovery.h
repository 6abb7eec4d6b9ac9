#pragma once

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "protocol/address.h"
#include "protocol/notice.h"

namespace oxcart::rpc {

/// Finds peers through neighbours, as a state machine with no I/O, threads or clock.
///
/// A peer asks each neighbour for the names that it wants. The neighbour answers with those of its
/// own neighbours that match, at once and whenever that changes, so nothing is polled. A wanted
/// peer that cannot be dialled is asked to dial the one that wants it.
class Discovery {
 public:
  /// What one neighbour may seek at a time, and how many of its introductions are kept.
  static constexpr std::size_t kMaxSeeks = 4096;
  static constexpr std::size_t kMaxCandidates = 8192;

  using Notices = std::vector<std::pair<std::string, Notice>>;
  using Names = std::set<std::string, std::less<>>;

  /// Where to dial for a name.
  struct Candidate {
    std::string name;
    Address address;
  };

  explicit Discovery(std::string own_name) : own_name_(std::move(own_name)) {}

  /// This peer is reached at `address`. A wildcard host stands for the one that a neighbour sees.
  void announce(const Address& address);
  /// Replaces the names and globs that this peer is looking for.
  void want(Names patterns);

  /// A link has come up. `host` is the neighbour's IP address, or empty if it shares this host.
  void on_linked(const std::string& name, std::string host);
  void on_unlinked(const std::string& name);
  void on_notice(const std::string& from, Notice notice);

  /// The notices to send, each after its neighbour's name.
  Notices take_notices() { return std::exchange(notices_, {}); }
  std::vector<Candidate> candidates() const;
  /// Whether this peer does not want that one itself, and no other host has asked it to dial it.
  bool is_only_invited_from_this_host(const std::string& name) const;
  /// What the neighbours have said about `pattern`, apart from addresses. It may be empty.
  std::string describe_search(const std::string& pattern) const;

 private:
  struct Introduction {
    std::vector<Address> addresses;
    bool is_invitation = false;
  };

  struct Neighbour {
    bool can_dial(const Neighbour& other) const;

    std::string host;
    std::vector<Address> addresses{};
    Names seeks{};
    Names told_of{};  // It is told when these peers leave.
    std::map<std::string, Introduction> introductions{};
  };
  using Neighbours = std::map<std::string, Neighbour>;

  bool is_wanted(const std::string& name) const;
  void answer_seek(Neighbours::value_type& seeker, const std::string& pattern);
  void introduce_to_seekers(Neighbours::value_type& sought);
  void introduce(Neighbours::value_type& seeker, Neighbours::value_type& sought);
  void tell(Neighbours::value_type& to, Notice::Kind kind, const Neighbours::value_type& about);
  void tell_all(const Notice& notice);

  const std::string own_name_;
  std::vector<Address> addresses_;
  Names wanted_;
  Neighbours neighbours_;
  Notices notices_;
};

}  // namespace oxcart::rpc
