#include "peer/site.h"

namespace oxcart {

void Site::settle(const std::string& name, const std::shared_ptr<Resident>& resident,
                  Strand& strand, Strand::Task on_alarm) const {
  // The resident, which has this site, lives for as long as its thread.
  strand.start(std::move(on_alarm), [this, name, resident](const std::exception& error) {
    log(rpc::LogLevel::kError, "in the {}: {}", name, error.what());
  });
  try {
    residence->add(name, resident);
  } catch (...) {
    strand.stop([] {});
    throw;
  }
}

}  // namespace oxcart
