#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

#include "link/directory.h"
#include "link/node_state.h"
#include "protocol/handshake.h"

namespace oxcart::rpc {

/// What a node's handshakes share: who it is, and whom it lets in. For the I/O thread.
class Admission {
 public:
  /// Holds a link for a handshake that this end has accepted, until that is attached or over.
  struct ReservedLink {
    std::shared_ptr<Link> link;
    ResumePoint resume_point;
  };

  Admission(NodeState& node_state, Directory& directory, std::uint64_t instance);

  NodeState& node_state() const { return node_state_; }
  const Hello& own() const { return own_; }

  /// With no token to authenticate peers, it goes by their user, unless it is insecure.
  bool is_for_one_user() const {
    return node_state_.tls == nullptr && !node_state_.options.insecure;
  }
  /// Why there is no room for another link, if there is none.
  std::optional<std::string> lack_of_room() const;
  /// Accepts the handshake's peer, or throws `Refused`.
  ReservedLink accept(Handshake& handshake);
  /// Connects the link that bears this node's own name, unless that has been done.
  void connect_to_self();

  /// A leader gets the other end's shared memory when both have committed to it. If it cannot map
  /// that, the handshake fails, and it offers none in the next one.
  void note_unmappable(const Hello& peer) { unmappable_.insert(peer.instance); }
  bool take_unmappable(const Hello& peer) { return unmappable_.erase(peer.instance) > 0; }

  /// Whether dialling that very peer again would be pointless.
  bool is_linked(const Hello& peer) const;
  /// The link to that very peer, while it has a stream.
  std::shared_ptr<Link> link_to(const Hello& peer) const;

 private:
  NodeState& node_state_;
  Directory& directory_;
  const Hello own_;
  std::set<std::uint64_t> unmappable_;
  std::uint64_t last_attempt_ = 0;
  std::int64_t newcomers_ = 0;  // Accepted handshakes that will add a stream.
};

}  // namespace oxcart::rpc
