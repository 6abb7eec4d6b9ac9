#include "oxcart/broker.h"

#include <concepts>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <variant>

#include "groups/membership/messages.h"
#include "groups/membership/roster.h"
#include "oxcart/base/cases.h"
#include "runtime/peer_context.h"

namespace oxcart {

/// What is behind a `Broker`. It drives a `Roster` for each group from its members' requests.
class BrokerService final : public BuiltinService,
                            public std::enable_shared_from_this<BrokerService> {
 public:
  explicit BrokerService(PeerContext peer_context) : peer_context_(std::move(peer_context)) {}

  void start() {
    peer_context_.add_service(std::string(wire::kBrokerService), shared_from_this(), executor_,
                              [this] { advance(); });
  }

  void close() {
    if (peer_context_.node->inherited()) return;
    peer_context_.service_router->remove(std::string(wire::kBrokerService), *this);
    stop({rpc::ErrorKind::kOther, "the broker is closed"});
  }

  void keep_only(std::string group, std::set<std::string> names) {
    if (peer_context_.node->inherited()) return;
    executor_.post([this, group = std::move(group), names = std::move(names)] {
      executor_.assert_current();
      const auto found = groups_.find(group);
      if (found == groups_.end()) return;
      found->second.roster.keep_only(names, Clock::now());
      executor_.alarm_by(found->second.roster.next_due());
    });
  }

  void on_request(std::string_view verb, std::unique_ptr<rpc::Request>& request) override {
    const auto post = [&](std::derived_from<MemberStatus> auto message) {
      message.member.name = request->caller();
      executor_.post([this, message, shared = std::shared_ptr(std::move(request))] {
        executor_.assert_current();
        serve(message, shared);
      });
    };
    const auto greet = [&](const wire::GreetBroker& /*greeting*/) { request->reply({}); };
    std::visit(Cases{greet, post},
               wire::read_request<wire::BrokerRequest>(verb, wire::payload_of(request->message())));
  }

  void on_abandoned() override { executor_.alarm_by(Clock::now()); }

  void stop(const rpc::Error& reason) override {
    executor_.stop([this, lost = rpc::Error(rpc::ErrorKind::kPeerLost, reason.what())] {
      executor_.assert_current();
      for (const auto& [name, group] : std::exchange(groups_, {})) {
        for (const HeldRequest& each : group.attending) each.request->fail(lost);
        for (const HeldRequest& each : group.asking) each.request->fail(lost);
      }
    });
    executor_.join();
  }

 private:
  using SharedRequest = std::shared_ptr<rpc::Request>;

  struct HeldRequest {
    MemberStatus status;
    SharedRequest request;
  };

  struct GroupEntry {
    Roster roster;
    std::list<HeldRequest> attending{};
    std::list<HeldRequest> asking{};
  };

  void serve(const wire::Attend& status, const SharedRequest& request) OXCART_REQUIRES(executor_) {
    const TimePoint now = Clock::now();
    GroupEntry& group = entry_of(status.group);
    drop_unwanted(status.group, group, now);  // The member may be back before its absence was seen.
    group.roster.join(status, now);
    hold(group.attending, status, request);
  }

  void serve(const wire::AskForView& status, const SharedRequest& request)
      OXCART_REQUIRES(executor_) {
    GroupEntry& group = entry_of(status.group);
    group.roster.learn(status, Clock::now());
    hold(group.asking, status, request);
  }

  GroupEntry& entry_of(const std::string& name) OXCART_REQUIRES(executor_) {
    const Roster fresh(started_, peer_context_.options.limits.dead_after, random_id());
    return groups_.try_emplace(name, GroupEntry{fresh}).first->second;
  }

  void hold(std::list<HeldRequest>& held, MemberStatus status, const SharedRequest& request) {
    status.view.members = {};  // A copy for each member would be quadratic in the group's size.
    held.push_back({std::move(status), request});
    executor_.alarm_by(Clock::now());
  }

  void advance() {
    executor_.assert_current();
    const TimePoint now = Clock::now();
    for (auto& [name, group] : groups_) {
      drop_unwanted(name, group, now);
      if (group.roster.advance(now)) log_view(name, group.roster.view());
      announce(group);
      executor_.alarm_by(group.roster.next_due());
    }
    std::erase_if(groups_, [](const auto& entry) {
      return entry.second.attending.empty() && entry.second.asking.empty();
    });
  }

  void drop_unwanted(const std::string& name, GroupEntry& group, TimePoint now) const {
    group.asking.remove_if([now](const HeldRequest& each) { return !each.request->wanted(now); });
    group.attending.remove_if([&](const HeldRequest& each) {
      if (each.request->wanted(now)) return false;
      const Member& member = each.status.member;
      peer_context_.log(rpc::LogLevel::kInfo, "'{}' is out of the group '{}': {}", member.name,
                        name,
                        peer_context_.node->link(member.name) ? "it has left"
                                                              : "its link to the broker has ended");
      group.roster.leave(member, now);
      return true;
    });
  }

  static void announce(GroupEntry& group) {
    std::optional<wire::Packet> view;
    group.asking.remove_if([&](const HeldRequest& each) {
      if (!each.status.wants(group.roster.view())) return false;
      if (!view) view = wire::write(group.roster.view());
      each.request->reply(view->payload());
      return true;
    });
  }

  void log_view(const std::string& name, const View& view) const {
    peer_context_.log(rpc::LogLevel::kInfo, "the group '{}' has {} members in epoch {}{}", name,
                      view.members.size(), view.epoch,
                      view.is_quorate ? "" : ", which is under min_size");
  }

  const PeerContext peer_context_;
  const TimePoint started_ = Clock::now();
  std::map<std::string, GroupEntry> groups_ OXCART_GUARDED_BY(executor_);
  SerialExecutor executor_{"oxcart-broker"};
};

Broker::Broker(const Peer& peer)
    : service_(std::make_shared<BrokerService>(PeerContext::of(peer))) {
  service_->start();
}

void Broker::close() { service_->close(); }

void Broker::keep_only(std::string group, std::set<std::string> names) {
  service_->keep_only(std::move(group), std::move(names));
}

}  // namespace oxcart
