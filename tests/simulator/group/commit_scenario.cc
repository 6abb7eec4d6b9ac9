#include "group/commit_scenario.h"

#include <algorithm>
#include <cstddef>
#include <list>
#include <string>
#include <vector>

#include "group/fake_broker.h"
#include "group/fake_member.h"

namespace oxcart::rpc::simulator {
namespace {

constexpr Duration kTimeout = CommitLedger::kTimeout;
constexpr std::size_t kMostMembers = 5;

class CommitScenario {
 public:
  CommitScenario(std::uint64_t seed, bool is_traced)
      : world_{Random(seed * 3), is_traced},
        workload_{random().pick<std::uint64_t>({1, 1, 2}), 1 + random().below(2),
                  random().pick<std::uint64_t>({1, 1, 2}), random().pick<Duration>({200ms, 1s})} {}

  Totals run() {
    start_broker();
    for (std::uint64_t count = 2 + random().below(3); count > 0; --count) join();
    network_.run_for(1s + random().up_to(2s));
    const std::uint64_t faults = 1 + random().below(12);
    for (std::uint64_t count = faults; count > 0; --count) {
      disturb();
      pause();
    }

    heal();
    require_progress(active(), CommitLedger::kRecovery, "after healing");
    if (random().one_in(4)) require_dismissal();
    for (FakeMember* member : active()) member->stall_until(kNever);
    network_.run_for(2 * kTimeout);
    for (const FakeMember* member : active()) {
      require(member->is_idle(), "a reduction of {} hangs", member->peer().name);
    }
    ledger_.finish();
    return {{"commits", ledger_.commits()},
            {"results in doubt", ledger_.in_doubt()},
            {"faults", faults}};
  }

 private:
  Random& random() { return world_.random; }
  FakePeer& broker() { return brokers_.back().peer(); }

  std::vector<FakeMember*> active() {
    std::vector<FakeMember*> found;
    for (FakeMember& member : members_) {
      if (member.is_active()) found.push_back(&member);
    }
    return found;
  }

  // A fault often comes just after the view that the last one caused, while survivors compare.
  void pause() {
    if (random().one_in(2)) {
      network_.run_for(2s, [this, views = ledger_.views()] { return ledger_.views() > views; });
      network_.run_for(random().up_to(2 * CallNetwork::kLongestDelay));
    } else {
      network_.run_for(random().up_to(random().pick<Duration>({300ms, 2s, 2s, 10s})));
    }
  }

  Duration length_of_fault() {
    const Duration length = random().up_to(random().pick<Duration>({300ms, 2s, 2s, 12s}));
    ledger_.on_fault(world_.now + length);
    return length;
  }

  void disturb() {
    ledger_.on_fault(world_.now);
    if (!broker().is_alive && random().one_in(2)) return start_broker();
    const std::vector<FakeMember*> members = active();
    if (members.size() < 2) return join();
    FakeMember& member = *members[random().below(members.size())];
    FakePeer& peer = member.peer();
    const auto tell = [&](std::string_view what) { world_.trace("FAULT: {} {}", peer.name, what); };
    switch (random().below(14)) {
      case 0:
      case 1:
        return members.size() < kMostMembers ? join() : member.end_epoch();
      case 2:
      case 3:
        tell("dies");
        network_.kill(peer);
        if (random().one_in(2)) join(network_.add_peer(peer.name));
        return;
      case 4:
      case 5:
        if (world_.now < peer.frozen_until) return;
        tell("leaves");
        member.leave();
        if (!random().one_in(3)) join(peer);
        return;
      case 6:
        tell("freezes");
        return network_.freeze(peer, length_of_fault());
      case 7:
      case 8: {
        const FakePeer& other = members[random().below(members.size())]->peer();
        tell("loses " + other.name);
        return network_.partition(peer, other, length_of_fault());
      }
      case 9:
        tell("loses the broker");
        return network_.partition(peer, broker(), length_of_fault());
      case 10:
        tell("stalls");
        return member.stall_until(world_.now + random().up_to(3 * kTimeout));
      case 11:
        tell("ends its epoch");
        return member.end_epoch();
      case 12:
        tell("spoils a reduction");
        return random().one_in(2) ? member.break_reducer() : member.use_wrong_op();
      default:
        return kill_broker();
    }
  }

  void join() { join(network_.add_peer(fmt::format("m{}", members_.size()))); }

  void join(FakePeer& peer) {
    world_.trace("{} joins", peer.name);
    members_.emplace_back(world_, network_, ledger_, peer, workload_);
  }

  void start_broker() {
    world_.trace("the broker starts");
    brokers_.emplace_back(world_, network_, ledger_);
    ledger_.on_healed();
  }

  void kill_broker() {
    world_.trace("FAULT: the broker dies");
    network_.kill(broker());
    ledger_.on_fault(kNever);
  }

  void heal() {
    if (!broker().is_alive) start_broker();
    while (active().size() < workload_.min_size) join();
    for (FakeMember* member : active()) member->mend();
    network_.run_for(ledger_.healed_at() - std::min(ledger_.healed_at(), world_.now));
    world_.trace("all faults have healed");
  }

  // They must all commit in one view that has just them, sooner than a timeout could help them to.
  void require_progress(const std::vector<FakeMember*>& members, Duration within,
                        std::string_view when) {
    const auto share_a_view = [&] {
      return std::ranges::all_of(members, [&](const FakeMember* member) {
        return member->view().id == members.front()->view().id &&
               member->view().members.size() == members.size() && member->commits_in_view() > 0;
      });
    };
    const Duration one_reduction = 2 * workload_.longest_pause + 10 * CallNetwork::kLongestDelay;
    require(network_.run_for(within + one_reduction, share_a_view), "the group is stuck {}", when);
    const FakeMember& first = *members.front();
    require(network_.run_for(within + one_reduction,
                             [&, before = first.commits()] { return first.commits() > before; }),
            "the group is stuck {}", when);
  }

  void require_dismissal() {
    std::vector<FakeMember*> members = active();
    if (members.size() <= workload_.min_size) return;
    const auto stalled = members.begin() + std::int64_t(random().below(members.size()));
    FakeMember& member = **stalled;
    world_.trace("{} stalls for good", member.peer().name);
    member.stall_until(kNever);
    members.erase(stalled);
    require_progress(members, 3 * kTimeout + CommitLedger::kRecovery, "with a stalled member");
    member.mend();
    require_progress(active(), CommitLedger::kRecovery, "without the member that it dismissed");
  }

  World world_;
  const Workload workload_;
  CallNetwork network_{world_};
  CommitLedger ledger_{world_};
  std::list<FakeBroker> brokers_;
  std::list<FakeMember> members_;
};

}  // namespace

Totals run_commit_scenario(std::uint64_t seed, bool is_traced) {
  return CommitScenario(seed, is_traced).run();
}

}  // namespace oxcart::rpc::simulator
