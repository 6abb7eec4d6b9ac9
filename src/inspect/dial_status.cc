#include "inspect/text.h"
#include "oxcart/inspection.h"
#include "runtime/peer_context.h"

namespace oxcart {

rpc::DialStatus dial_status(const Peer& peer, std::string_view address) {
  rpc::DialStatus status = PeerContext::of(peer).node->dial_status(address);
  status.error = as_text(status.error);
  status.endpoint = as_text(status.endpoint);
  return status;
}

}  // namespace oxcart
