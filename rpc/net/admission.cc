#include "net/admission.h"

#include <fmt/format.h>

#include <utility>

namespace oxcart::rpc {

std::optional<std::string> Admission::objection(const Handshake& handshake) const {
  const Hello& peer = handshake.theirs();
  if (peer.instance == own_.instance) return "a peer needs no connection to itself";
  const auto claimed = claims_.find(peer.name);
  const std::optional<std::uint64_t> holder =
      claimed != claims_.end() ? claimed->second : directory_.instance_of(peer.name);
  if (peer.name == own_.name || (holder && *holder != peer.instance)) {
    return fmt::format("the name '{}' is taken by another live peer", peer.name);
  }
  // The leader's word goes: if it has accepted, it has given up any earlier connection.
  if (holder && handshake.leads()) return "the two peers are linked already";
  return std::nullopt;
}

Admission::Claim Admission::claim(const Hello& peer) {
  const std::uint64_t* instance = &(claims_[peer.name] = peer.instance);
  return {instance, [this, name = peer.name](const std::uint64_t*) { claims_.erase(name); }};
}

void Admission::admit(const Handshake& handshake, std::unique_ptr<Stream> stream) {
  const Hello& peer = handshake.theirs();
  directory_.get(peer.name)->attach(std::move(stream), handshake.agreed_limits(), peer.instance);
}

bool Admission::is_linked(const Hello& peer) const {
  return peer.instance == own_.instance || directory_.instance_of(peer.name) == peer.instance;
}

}  // namespace oxcart::rpc
