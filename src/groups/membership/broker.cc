#include "oxcart/broker.h"

#include <fmt/format.h>

#include <list>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "groups/membership/broker_client.h"
#include "groups/membership/roster.h"
#include "runtime/peer_context.h"
#include "runtime/strand.h"

namespace oxcart {

/// Drives a `Roster` for each group, from the calls of `BrokerClient`.
class Registry final : public BuiltinService, public std::enable_shared_from_this<Registry> {
 public:
  explicit Registry(PeerContext peer_context) : peer_context_(std::move(peer_context)) {}

  void start() {
    peer_context_.settle(std::string(kBroker), shared_from_this(), *strand_, [this] { review(); });
  }

  void close() {
    if (peer_context_.node->inherited()) return;
    peer_context_.service_router->remove(std::string(kBroker), *this);
    stop({rpc::ErrorKind::kOther, "the broker is closed"});
  }

  void keep_only(std::string group, std::set<std::string> names) {
    if (peer_context_.node->inherited()) return;
    strand_->post([this, group = std::move(group), names = std::move(names)] {
      const auto found = groups_.find(group);
      if (found == groups_.end()) return;
      found->second.roster.keep_only(names, rpc::Clock::now());
      strand_->ring_by(found->second.roster.next_due());
    });
  }

  void on_request(std::string_view verb, std::unique_ptr<rpc::Request> request) override {
    strand_->post([this, verb = std::string(verb), request = std::shared_ptr(std::move(request))] {
      try {
        take(verb, request);
      } catch (const std::exception&) {
        request->fail(BackgroundError::current().error);
      }
    });
  }

  void on_abandoned() override { strand_->ring_by(rpc::Clock::now()); }

  void stop(const rpc::Error& reason) override {
    strand_->stop([this, lost = rpc::Error(rpc::ErrorKind::kPeerLost, reason.what())] {
      for (const auto& [name, group] : std::exchange(groups_, {})) {
        for (const Parked& each : group.attending) each.request->fail(lost);
        for (const Parked& each : group.asking) each.request->fail(lost);
      }
    });
  }

 private:
  struct Parked {
    Claim claim;
    std::shared_ptr<rpc::Request> request;
  };

  struct Entry {
    Roster roster;
    std::list<Parked> attending{};
    std::list<Parked> asking{};
  };

  void take(std::string_view verb, const std::shared_ptr<rpc::Request>& request) {
    if (verb == "greet") return request->reply({});
    if (verb != "attend" && verb != "ask") {
      throw rpc::Error(rpc::ErrorKind::kNoSuchFunction, fmt::format("a broker cannot {}", verb));
    }
    ByteReader in(request->message().body);
    Claim claim = take_claim(in);
    claim.member.name = request->caller();
    const rpc::TimePoint now = rpc::Clock::now();
    const Roster fresh(started_, peer_context_.options.limits.dead_after, random_id());
    Entry& group = groups_.try_emplace(claim.group, Entry{fresh}).first->second;
    if (verb == "attend") {
      drop_unwanted(claim.group, group, now);  // It may be back before its absence was seen.
      group.roster.attend(claim, now);
    } else {
      group.roster.learn(claim, now);
    }
    claim.view.members = {};
    (verb == "attend" ? group.attending : group.asking).push_back({std::move(claim), request});
    strand_->ring_by(now);
  }

  void review() {
    const rpc::TimePoint now = rpc::Clock::now();
    for (auto& [name, group] : groups_) {
      drop_unwanted(name, group, now);
      if (group.roster.advance(now)) log_view(name, group.roster.view());
      announce(group);
      strand_->ring_by(group.roster.next_due());
    }
    std::erase_if(groups_, [](const auto& entry) {
      return entry.second.attending.empty() && entry.second.asking.empty();
    });
  }

  void drop_unwanted(const std::string& name, Entry& group, rpc::TimePoint now) const {
    group.asking.remove_if([now](const Parked& each) { return !each.request->wanted(now); });
    group.attending.remove_if([&](const Parked& each) {
      if (each.request->wanted(now)) return false;
      const Member& member = each.claim.member;
      peer_context_.log(rpc::LogLevel::kInfo, "'{}' is out of the group '{}': {}", member.name,
                        name,
                        peer_context_.node->link(member.name) ? "it has left"
                                                              : "its link to the broker has ended");
      group.roster.leave(member, now);
      return true;
    });
  }

  static void announce(Entry& group) {
    std::string body;
    group.asking.remove_if([&](const Parked& each) {
      if (!each.claim.wants(group.roster.view())) return false;
      if (body.empty()) put_view(body, group.roster.view());
      each.request->reply(note(body));
      return true;
    });
  }

  void log_view(const std::string& name, const View& view) const {
    peer_context_.log(rpc::LogLevel::kInfo, "the group '{}' has {} members in epoch {}{}", name,
                      view.members.size(), view.epoch,
                      view.is_quorate ? "" : ", which is under min_size");
  }

  const PeerContext peer_context_;
  const rpc::TimePoint started_ = rpc::Clock::now();
  const std::shared_ptr<Strand> strand_ = std::make_shared<Strand>();
  std::map<std::string, Entry> groups_;
};

Broker::Broker(const Peer& peer) : registry_(std::make_shared<Registry>(PeerContext::of(peer))) {
  registry_->start();
}

void Broker::close() { registry_->close(); }

void Broker::keep_only(std::string group, std::set<std::string> names) {
  registry_->keep_only(std::move(group), std::move(names));
}

}  // namespace oxcart
