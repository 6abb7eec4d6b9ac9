#include "net/admission.h"

#include <fmt/format.h>

namespace oxcart::rpc {

Admission::Admission(NodeState& node_state, Directory& directory, std::uint64_t instance)
    : node_state_(node_state),
      directory_(directory),
      own_{node_state.options.name, instance,
           kFeatureGrants | kFeatureStreams |
               (node_state.options.shared_memory ? kFeatureSharedMemory : 0),
           node_state.options.limits} {}

std::optional<std::string> Admission::lack_of_room() const {
  const std::uint64_t most = own_.limits.max_connections;
  if (std::cmp_less(node_state_.streams.load() + newcomers_, most)) return std::nullopt;
  return fmt::format("'{}' has as many links as max_connections allows, which is {}", own_.name,
                     most);
}

Admission::ReservedLink Admission::accept(Handshake& handshake) {
  const Hello& peer = handshake.theirs();
  if (peer.instance == own_.instance) throw Refused("a peer needs no connection to itself");
  if (peer.name == own_.name) {
    throw Refused(fmt::format("the name '{}' is taken by another live peer", peer.name));
  }
  const std::shared_ptr<Link> known = directory_.find(peer.name);
  const int added = known && known->has_stream() ? 0 : 1;
  if (const std::optional<std::string> lack = lack_of_room(); lack && added > 0) {
    throw Refused(*lack);
  }
  const std::shared_ptr<Link> link = directory_.link(peer.name);
  const Offer offer = handshake.offer(++last_attempt_);
  const ResumePoint resume_point = link->accept(offer);
  newcomers_ += added;
  const auto release = [this, link, added, attempt = offer.attempt](const Link*) {
    link->forgo(attempt);
    newcomers_ -= added;
  };
  return {{link.get(), release}, resume_point};
}

void Admission::connect_to_self() {
  const std::shared_ptr<Link> link = directory_.link(own_.name);
  if (link->has_stream()) return;
  std::unique_ptr<ByteStream> stream = make_self_stream(own_.limits.max_shared_bytes);
  link->accept({own_.instance, ++last_attempt_});
  link->attach(std::move(stream), {own_.instance, last_attempt_, own_.limits, {}, own_.features},
               {});
}

bool Admission::is_linked(const Hello& peer) const {
  if (peer.instance == own_.instance) return true;
  const std::shared_ptr<Link> link = directory_.find(peer.name);
  return link && link->is_sound(peer.instance);
}

std::shared_ptr<Link> Admission::link_to(const Hello& peer) const {
  std::shared_ptr<Link> link = directory_.find(peer.name);
  return link && link->is_with(peer.instance) ? link : nullptr;
}

}  // namespace oxcart::rpc
