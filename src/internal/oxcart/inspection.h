#pragma once

#include <string_view>

#include "oxcart/rpc/stats.h"
#include "oxcart/stats.h"
#include "oxcart/tree/tree.h"

// What the bindings need of src/inspect/.

namespace oxcart {

class Peer;

/// Statistics as plain data: what Python's `stats()` gives, and what other peers are told.
Tree stats_tree(std::string_view peer, const PeerStats& stats);
Tree stats_tree(const ReplayStats& stats);

/// See `rpc::Node::dial_status`. Its texts are valid UTF-8, but for the peer's name.
rpc::DialStatus dial_status(const Peer& peer, std::string_view address);

}  // namespace oxcart
