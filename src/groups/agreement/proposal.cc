#include "groups/agreement/proposal.h"

#include <memory>

#include "codec/encoder.h"

namespace oxcart {

wire::Packet encode_outline(const Tree& outline) {
  Encoder encoder(0);  // An outline has no arrays.
  const rpc::Payload payload = encoder.encode(outline);
  return {std::string(payload.schema), std::string(payload.body)};
}

Tree decode_outline(const wire::Packet& packet, const DecodeRules& rules) {
  rpc::Message message;
  message.schema = std::make_shared<std::string>(packet.schema);
  message.body = packet.body;
  return decode(message, rules);
}

}  // namespace oxcart
