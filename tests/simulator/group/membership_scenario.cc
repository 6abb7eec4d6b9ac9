#include "group/membership_scenario.h"

#include <deque>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "groups/membership/roster.h"
#include "world.h"

namespace oxcart::rpc::simulator {
namespace {

constexpr Duration kDeadAfter = 2s;
constexpr Duration kLongestRedial = 500ms;
constexpr Duration kLongestDelay = 20ms;
constexpr Duration kLongestStep = 40ms;

template <typename T>
using InFlight = std::deque<std::pair<TimePoint, T>>;

// A member's stream with one life of the broker. Each end learns of its loss in its own time.
struct BrokerStream {
  InFlight<MemberStatus> to_broker{};  // Each asks for a view. The first also joins.
  InFlight<View> to_member{};
  std::optional<MemberStatus> asking{};
  bool has_attended = false;
  bool is_lost = false;
  TimePoint broker_notices = kNever;
  TimePoint member_notices = kNever;
};

struct GroupProcess {
  MemberStatus status;
  std::optional<BrokerStream> stream{};
  bool is_alive = true;
  TimePoint dial_at{};
  TimePoint frozen_until{};
};

class MembershipScenario {
 public:
  MembershipScenario(std::uint64_t seed, bool is_traced)
      : world_{Random(~seed), is_traced}, min_size_(random().pick<std::uint64_t>({1, 1, 2, 3})) {}

  Totals run() {
    restart_broker();
    for (std::uint64_t faults = random().below(25); faults > 0; --faults) {
      disturb();
      pass(random().up_to(random().pick<Duration>({30ms, 300ms, 3s})));
    }
    if (!roster_) restart_broker();
    if (std::ranges::none_of(processes_, &GroupProcess::is_alive)) join();
    pass(4 * kDeadAfter);
    const View settled = require_agreement();

    // A group that works is not disturbed by a new broker, even if a stranger finds that first.
    kill_broker();
    pass(random().up_to(1s));
    restart_broker();
    const bool has_joiner = random().one_in(2);
    if (has_joiner) join();
    const std::size_t views = views_.size();
    pass(2 * kDeadAfter);
    require(views_.size() == views + (has_joiner ? 1 : 0), "a broker's restart made extra views");
    const View last = require_agreement();
    require(
        std::ranges::equal(settled.members, std::span(last.members).first(settled.members.size())),
        "a broker's restart changed who is oldest");
    return {{"views", views_.size()}};
  }

 private:
  Random& random() { return world_.random; }
  TimePoint after_up_to(Duration most) { return world_.now + random().up_to(most); }

  void disturb() {
    const std::uint64_t kind = random().below(8);
    if (kind < 3 || processes_.empty()) return join();
    if (kind == 3) return roster_ ? kill_broker() : restart_broker();
    GroupProcess& process =
        *std::next(processes_.begin(), std::int64_t(random().below(processes_.size())));
    world_.trace("fault {} for {}", kind, process.status.member.name);
    if (kind == 4) process.is_alive = false;
    if (kind == 5) process.frozen_until = after_up_to(2 * kDeadAfter);
    if (kind == 4 || kind == 6 || process.frozen_until > world_.now + kDeadAfter) {
      lose_stream(process, kDeadAfter);
    }
    if (kind == 7 && process.is_alive) ask_for_new_view(process);
  }

  // It may bear the name of one that has died.
  void join() {
    const std::string name = fmt::format("m{}", random().below(6));
    const bool is_taken = std::ranges::any_of(processes_, [&](const GroupProcess& each) {
      return each.is_alive && each.status.member.name == name;
    });
    const std::uint64_t id = ++last_id_;
    processes_.push_back({{"group", {is_taken ? fmt::format("n{}", id) : name, id}, min_size_}});
    world_.trace("{} joins", processes_.back().status.member.name);
  }

  void kill_broker() {
    world_.trace("the broker dies");
    roster_.reset();
    for (GroupProcess& process : processes_) {
      lose_stream(process, kLongestDelay);
      if (process.stream) process.stream->has_attended = false;
    }
  }

  void restart_broker() {
    world_.trace("the broker starts");
    roster_.emplace(world_.now, kDeadAfter, random().next());
  }

  void lose_stream(GroupProcess& process, Duration noticed_within) {
    if (!process.stream || std::exchange(process.stream->is_lost, true)) return;
    process.stream->broker_notices = after_up_to(noticed_within);
    process.stream->member_notices = after_up_to(noticed_within);
  }

  void ask_for_new_view(GroupProcess& process) {
    if (!process.status.view.is_quorate || std::exchange(process.status.needs_new_view, true))
      return;
    ask(process);
  }

  void ask(GroupProcess& process) {
    if (!process.stream) return;
    process.stream->to_member.clear();  // The call before is cancelled.
    process.stream->to_broker.emplace_back(after_up_to(kLongestDelay), process.status);
  }

  void pass(Duration length) {
    for (const TimePoint end = world_.now + length; world_.now < end;) {
      world_.now = after_up_to(kLongestStep);
      for (GroupProcess& process : processes_) {
        if (process.stream && roster_) step_broker(process, *process.stream);
        if (process.is_alive && world_.now >= process.frozen_until) step_member(process);
      }
      if (roster_) advance_roster();
      processes_.remove_if([](const GroupProcess& each) {
        return !each.is_alive && !(each.stream && each.stream->has_attended);
      });
    }
  }

  void step_member(GroupProcess& process) {
    std::optional<BrokerStream>& stream = process.stream;
    // A link has one stream at a time, so the broker has ended the old one when it takes the new.
    if (stream && world_.now >= stream->member_notices && !stream->has_attended) {
      stream.reset();
      process.dial_at = after_up_to(kLongestRedial);
    }
    if (!stream && world_.now >= process.dial_at) {
      process.dial_at = after_up_to(kLongestRedial);
      if (roster_) stream.emplace();
      ask(process);
    }
    if (stream && !stream->is_lost && is_due(stream->to_member)) {
      const View view = std::move(stream->to_member.front().second);
      require(process.status.wants(view), "{} was given a view that is old, or not its own",
              process.status.member.name);
      process.status.enter(view);
      ask(process);
    }
    if (random().one_in(8) && has_lost_a_member(process)) ask_for_new_view(process);
  }

  bool has_lost_a_member(const GroupProcess& process) const {
    const View& view = process.status.view;
    return std::cmp_less(std::ranges::count_if(processes_,
                                               [&](const GroupProcess& each) {
                                                 return each.is_alive &&
                                                        view.rank_of(each.status.member) &&
                                                        each.status.view.epoch <= view.epoch;
                                               }),
                         view.members.size());
  }

  void step_broker(const GroupProcess& process, BrokerStream& stream) {
    if (world_.now >= stream.broker_notices && std::exchange(stream.has_attended, false)) {
      roster_->leave(process.status.member, world_.now);
    }
    if (stream.is_lost) return;
    for (; is_due(stream.to_broker); stream.to_broker.pop_front()) {
      stream.asking = std::move(stream.to_broker.front().second);
      if (!std::exchange(stream.has_attended, true)) roster_->join(*stream.asking, world_.now);
      roster_->learn(*stream.asking, world_.now);
    }
    if (stream.to_broker.empty() && stream.asking && stream.asking->wants(roster_->view())) {
      stream.to_member.emplace_back(after_up_to(kLongestDelay), roster_->view());
      stream.asking.reset();
    }
  }

  void advance_roster() {
    if (world_.now < roster_->next_due()) return;
    const View before = roster_->view();
    if (!roster_->advance(world_.now)) return;
    const View& view = roster_->view();
    world_.trace("epoch {} has {} members", view.epoch, view.members.size());
    require(views_.try_emplace(view.id, view).second, "two views have one id");
    require(view.epoch > before.epoch, "the epoch went back");
    require(view.members.empty() || view.is_quorate == (view.members.size() >= min_size_),
            "min_size was not kept");
    std::vector<std::size_t> old_ranks;
    old_ranks.reserve(view.members.size());
    for (const Member& member : view.members) {
      old_ranks.push_back(before.rank_of(member).value_or(before.members.size()));
    }
    require(std::ranges::is_sorted(old_ranks), "a member has passed an older one");
  }

  View require_agreement() const {
    const View& view = roster_->view();
    require(view.members.size() == processes_.size(), "the view has {} of {} members",
            view.members.size(), processes_.size());
    for (const GroupProcess& process : processes_) {
      require(process.status.view.id == view.id && !process.status.needs_new_view,
              "{} is left behind", process.status.member.name);
    }
    return view;
  }

  template <typename T>
  bool is_due(const InFlight<T>& queue) const {
    return !queue.empty() && queue.front().first <= world_.now;
  }

  World world_;
  const std::uint64_t min_size_;
  std::optional<Roster> roster_;
  std::list<GroupProcess> processes_;
  std::map<std::uint64_t, View> views_;
  std::uint64_t last_id_ = 0;
};

}  // namespace

Totals run_membership_scenario(std::uint64_t seed, bool is_traced) {
  return MembershipScenario(seed, is_traced).run();
}

}  // namespace oxcart::rpc::simulator
