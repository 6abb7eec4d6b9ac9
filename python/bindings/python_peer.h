#pragma once

#include <utility>

#include "oxcart/peer.h"
#include "tensors.h"

namespace oxcart::python {

/// Every `Peer` that the bindings see is one of these.
struct PythonPeer : Peer {
  PythonPeer(PeerOptions options, Arrays wanted) : Peer(std::move(options)), arrays(wanted) {}

  const Arrays arrays;
};

/// What the tensors that arrive at the peer become.
inline Arrays arrays_of(const Peer& peer) { return static_cast<const PythonPeer&>(peer).arrays; }

}  // namespace oxcart::python
