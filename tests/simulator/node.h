#pragma once

#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "dialling.h"
#include "link.h"
#include "process.h"
#include "protocol/discovery.h"
#include "reader.h"
#include "service.h"

namespace oxcart::rpc::simulator {

/// One process, in the place of rpc/node.cc, rpc/link/directory.cc, `Connector` and
/// `DiscoveryDriver`. Destroying it kills it.
class FakeNode {
 public:
  FakeNode(Cluster& cluster, Host& host, Hello own);
  FakeNode(const FakeNode&) = delete;
  FakeNode& operator=(const FakeNode&) = delete;
  ~FakeNode();

  std::uint64_t instance() const { return process_.own.instance; }
  void listen();
  void connect(const Address& address) { diallers_.emplace_back(process_, address); }
  /// A call in a session goes to one that is open, if there is any, wherever that is.
  void call(Plan plan);
  /// Cancels one of its latest calls, unless that has ended.
  void cancel_one();
  void say_goodbye();
  bool is_closing() const { return is_closing_; }
  /// What follows the goodbye, whether or not that has been written.
  void disconnect();

  /// Does all that is due, and tells the host when to wake it.
  void step();
  void check_at_rest() const;

 private:
  // A caller that waits for credit.
  struct Waiter {
    Record* record;
    std::shared_ptr<FakeLink> link{};
    OutgoingCalls::WaiterId turn = 0;
    std::uint64_t life = 0;  // That a call in a session is bound to.
  };

  bool try_submit(Waiter& waiter);
  void serve_waiters();
  std::shared_ptr<FakeLink> route(const std::string& to);
  std::shared_ptr<FakeLink> least_loaded(const std::string& pattern) const;
  void stop_listening();
  void sweep();
  void sweep_link(FakeLink& link);
  void follow_neighbours();
  void follow_leads();

  World& world_;
  const std::unique_ptr<FakeService> service_;
  Process process_;
  Discovery discovery_;
  std::map<std::string, std::uint64_t> streams_;  // The ones that discovery knows of.
  std::list<FakeHandshakeDriver> handshakes_;
  std::list<FakeDialler> diallers_;
  std::map<std::string, FakeDialler> discovery_diallers_;
  std::vector<Waiter> waiters_;
  std::vector<std::shared_ptr<FakeCall>> calls_;
  std::list<FakeReader> readers_;
  bool is_closing_ = false;
};

}  // namespace oxcart::rpc::simulator
