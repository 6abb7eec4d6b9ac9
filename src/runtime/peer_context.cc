#include "runtime/peer_context.h"

namespace oxcart {

void PeerContext::settle(const std::string& name, const std::shared_ptr<BuiltinService>& resident,
                         Strand& strand, Strand::Task on_alarm) const {
  // The resident, which has this site, lives for as long as its thread.
  strand.start(std::move(on_alarm), [this, name, resident](const std::exception& error) {
    log(rpc::LogLevel::kError, "in the {}: {}", name, error.what());
  });
  try {
    service_router->add(name, resident);
  } catch (...) {
    strand.stop([] {});
    throw;
  }
}

}  // namespace oxcart
