#pragma once

#include <map>
#include <string>
#include <variant>

#include "group/call_network.h"
#include "group/commit_ledger.h"
#include "groups/membership/messages.h"
#include "groups/membership/roster.h"

namespace oxcart::rpc::simulator {

/// One life of a broker: the production `Roster`, driven as `BrokerService` drives it.
class FakeBroker final : public CallHandler {
 public:
  static constexpr const char* kName = "broker";

  FakeBroker(World& world, CallNetwork& network, CommitLedger& ledger)
      : world_(world),
        network_(network),
        ledger_(ledger),
        peer_(network.add_peer(kName)),
        roster_(world.now, CallNetwork::kDeadAfter, world.random.next()) {
    peer_.handler = this;
  }

  FakePeer& peer() const { return peer_; }

  void on_request(RequestId request, const std::string& /*caller*/, std::string_view verb,
                  const Payload& payload) override {
    const auto message = wire::read_request<wire::BrokerRequest>(verb, payload);
    if (const auto* status = std::get_if<wire::Attend>(&message)) {
      roster_.join(*status, world_.now);
      present_.emplace(request, status->member);
    } else {
      roster_.learn(asking_[request] = std::get<wire::AskForView>(message), world_.now);
    }
    advance();
  }

  void on_abandoned(RequestId request) override {
    asking_.erase(request);
    if (const auto member = present_.extract(request)) roster_.leave(member.mapped(), world_.now);
    advance();
  }

 private:
  void advance() {
    if (roster_.advance(world_.now)) ledger_.on_view_made(roster_.view());
    std::erase_if(asking_, [this](const auto& entry) {
      const bool is_wanted = entry.second.wants(roster_.view());
      if (is_wanted) network_.answer(entry.first, wire::write(roster_.view()));
      return is_wanted;
    });
    network_.schedule(peer_, roster_.next_due(), [this] { advance(); });
  }

  World& world_;
  CallNetwork& network_;
  CommitLedger& ledger_;
  FakePeer& peer_;
  Roster roster_;
  std::map<RequestId, Member> present_;
  std::map<RequestId, MemberStatus> asking_;
};

}  // namespace oxcart::rpc::simulator
