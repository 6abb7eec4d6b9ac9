#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "link/directory.h"
#include "net/admission.h"
#include "net/dialler.h"
#include "net/loop.h"
#include "protocol/discovery.h"

namespace oxcart::rpc {

/// Runs discovery over a node's links, and dials what it finds. For the I/O thread.
class DiscoveryDriver {
 public:
  DiscoveryDriver(Loop& loop, Admission& admission, Directory& directory)
      : loop_(loop),
        admission_(admission),
        directory_(directory),
        discovery_(admission.own().name) {}

  void announce(const Address& address) { discovery_.announce(address); }
  /// Before a sweep of the links.
  void check_links();
  /// After it.
  void follow(Directory::Reports& reports);
  /// What has come of looking for a name or glob. It may be empty.
  std::string describe_search(const std::string& pattern) const;

 private:
  void update_neighbour(const std::string& name, Destination::SweepReport& report);
  void send_notices();
  void update_diallers(const Directory::Reports& reports);

  Loop& loop_;
  Admission& admission_;
  Directory& directory_;
  Discovery discovery_;
  std::map<std::string, std::uint64_t> streams_;                     // By neighbour.
  std::map<std::pair<Expectation, std::string>, Dialler> diallers_;  // By peer and address.
};

}  // namespace oxcart::rpc
