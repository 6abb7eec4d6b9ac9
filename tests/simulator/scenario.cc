#include "scenario.h"

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "node.h"

namespace oxcart::rpc::simulator {
namespace {

/// Milder faults are held to stronger promises.
enum class Climate : std::uint8_t {
  kCalm,       ///< No call is lost.
  kBriefCuts,  ///< Nor here.
  kPause,      ///< Nor to one freeze or partition that is well within `dead_after`.
  kKills,      ///< Each is noticed within a second.
  kStorm,
};

constexpr Duration kHandshakeTimeout = 1s;
constexpr Duration kLinger = 250ms;
constexpr Duration kLongTimeout = 120s;
constexpr std::uint64_t kMostSteps = 1'000'000;

struct Setting {
  explicit Setting(Random& random)
      : climate(
            random.pick({Climate::kCalm, Climate::kBriefCuts, Climate::kBriefCuts, Climate::kPause,
                         Climate::kKills, Climate::kStorm, Climate::kStorm, Climate::kStorm})),
        has_long_messages(random.one_in(10)),
        window(has_long_messages && random.one_in(8) ? 400'000 : random.pick({1500, 3000, 6000})),
        dead_after(random.pick<Duration>({1s, 2s, 10s})),
        span(random.pick<Duration>({20ms, 300ms, 2s, 4s})),
        network{random.pick<Duration>({50us, 1ms, 5ms}),
                has_long_messages ? random.pick<std::size_t>({50'000, 200'000, 2'000'000})
                                  : random.pick<std::size_t>({500, 4000, 64'000})} {}

  Climate climate;
  bool has_long_messages;
  std::uint64_t window;  ///< No node's is larger.
  Duration dead_after;   ///< Nor is this.
  Duration span;         ///< Of the calls and faults.
  Network::Conditions network;
};

/// A name, and the process that has it now.
struct Member {
  Host* host;
  bool listens;
  std::vector<Address> dials{};
  std::unique_ptr<Node> node{};
};

class Scenario {
 public:
  Scenario(Random random, const Setting& setting, bool is_traced)
      : setting_(setting), stage_{{random, is_traced}, {stage_.world, setting.network}} {}

  SharedCounter run() {
    world_.trace("Climate {}, window {}, dead_after {:g} s", static_cast<int>(setting_.climate),
                 setting_.window, in_seconds(setting_.dead_after));
    cast();
    schedule_calls();
    schedule_faults();
    run_until(TimePoint(setting_.span));
    heal();
    demand_progress();
    return {stage_.ledger.size(), stage_.ledger.results(), faults_, stage_.resumes, steps_};
  }

 private:
  void at(TimePoint time, std::function<void()> action) {
    agenda_.emplace(time, std::move(action));
  }
  TimePoint some_time() { return TimePoint(random_.up_to(setting_.span)); }
  Member& some_member() { return members_[random_.below(members_.size())]; }
  bool may_lose_calls() const { return setting_.climate >= Climate::kKills; }

  bool can_act(const Member& member) const {
    return member.node && !member.node->is_closing() && world_.now > member.host->frozen_until;
  }

  void run_until(TimePoint end) {
    for (;;) {
      TimePoint next = agenda_.empty() ? kNever : agenda_.begin()->first;
      Node* woken = nullptr;
      for (const Member& member : members_) {
        const TimePoint time = std::max(member.host->wake_at, member.host->frozen_until);
        if (!member.node || time > next) continue;
        next = time;
        woken = member.node.get();
      }
      if (next > end) break;
      require(++steps_ < kMostSteps, "the nodes spin");
      world_.now = std::max(world_.now, next);
      woken != nullptr ? woken->step() : agenda_.extract(agenda_.begin()).mapped()();
    }
    world_.now = end;
  }

  // Everyone dials the hub. Other links come from discovery, or from dialling that crosses.
  void cast() {
    for (const std::string_view name : {"hub", "model-0", "model-1", "client", "outbound"}) {
      if (members_.size() >= 2 && random_.one_in(3)) continue;
      members_.push_back({&stage_.network.add_host(std::string(name)), name != "outbound"});
    }
    for (Member& member : members_) {
      for (const Member& other : members_) {
        if (&other == &member || !other.listens) continue;
        if (&other == &members_.front() || random_.one_in(5)) {
          member.dials.push_back(other.host->address);
        }
      }
      at(random_.one_in(8) ? some_time() : TimePoint(), [this, &member] { start(member); });
    }
  }

  void start(Member& member) {
    Hello hello{member.host->name, random_.next()};
    hello.limits.max_queued_bytes = random_.one_in(4) ? setting_.window / 2 : setting_.window;
    hello.limits.dead_after = random_.one_in(8) ? setting_.dead_after * 3 / 4 : setting_.dead_after;
    hello.limits.handshake_timeout = kHandshakeTimeout;
    // Shared memory cannot resume, so a cut there does lose calls.
    if (setting_.climate != Climate::kBriefCuts && random_.one_in(3)) {
      hello.features = kFeatureSharedMemory;
    }
    if (!random_.one_in(6)) hello.features |= kFeatureGrants;
    hello.limits.max_total_queued_bytes = setting_.window * random_.pick({1, 2, 8, 400}) / 4;
    world_.trace("{} starts as {:x}, with features {}", hello.name, hello.instance, hello.features);
    member.node = std::make_unique<Node>(stage_, *member.host, std::move(hello));
    if (member.listens) member.node->listen();
    for (const Address& address : member.dials) member.node->connect(address);
  }

  std::size_t some_size() {
    if (setting_.has_long_messages && random_.one_in(12)) {
      return kMaxContentBytes - 100 + random_.below(random_.pick({200, 400'000}));
    }
    return random_.below(random_.pick({1, 100, 100, 1000, 4000}));
  }

  void call(const Member& caller, const std::string& to, std::string_view function) {
    if (!can_act(caller)) return;
    const Duration timeout = random_.pick<Duration>({1ms, 50ms, 2s, kLongTimeout, kLongTimeout});
    caller.node->call({
        .to = to,
        .function = function,
        .request_bytes = some_size(),
        .reply_bytes = some_size(),
        .deadline = timeout == kLongTimeout ? kNever : world_.now + random_.up_to(timeout),
        .priority = random_.pick({0, 0, 0, 1, -1}),
        .rows = function == "batched" ? random_.pick({1, 1, 2, 9}) : 1,
        .lends = random_.one_in(2),
        .raises = random_.one_in(16),
        .may_be_lost = may_lose_calls(),
    });
  }

  // Calls come in bursts, so that they meet in queues and run out of credit.
  void schedule_calls() {
    for (std::uint64_t bursts = 2 + random_.below(10); bursts > 0; --bursts) {
      const Member& caller = some_member();
      const Member& server = some_member();
      if (&caller == &server) continue;
      const bool has_glob = !caller.host->name.starts_with("model") && random_.one_in(5);
      const std::string to = has_glob ? "model-*" : server.host->name;
      const std::string_view usual = kFunctions.at(random_.below(kFunctions.size()));
      const TimePoint start = some_time();
      const auto length = random_.pick<Duration>({0ms, 5ms, 100ms});
      busy_times_.push_back(start);
      for (std::uint64_t calls = 1 + random_.below(12); calls > 0; --calls) {
        const std::string_view function =
            random_.one_in(4) ? kFunctions.at(random_.below(kFunctions.size())) : usual;
        const TimePoint time = start + random_.up_to(length);
        at(time, [this, &caller, to, function] { call(caller, to, function); });
        if (!random_.one_in(6)) continue;
        at(time + random_.up_to(10ms), [this, &caller] {
          if (can_act(caller)) caller.node->cancel_one();
        });
      }
    }
  }

  void schedule_faults() {
    if (setting_.climate == Climate::kCalm) return;
    const std::uint64_t count = setting_.climate == Climate::kPause ? 1 : 1 + random_.below(14);
    for (; faults_ < count; ++faults_) {
      const TimePoint time = busy_times_.empty() || random_.one_in(3)
                                 ? some_time()
                                 : busy_times_[random_.below(busy_times_.size())] +
                                       random_.up_to(8 * setting_.network.longest_delay);
      at(std::min(time, TimePoint(setting_.span)), [this] { strike(); });
    }
  }

  void strike() {
    Network& network = stage_.network;
    if (setting_.climate == Climate::kPause) {
      return random_.one_in(2) ? freeze(some_member()) : partition(*some_member().host);
    }
    if (setting_.climate == Climate::kKills) return stop(some_member());
    if (setting_.climate == Climate::kBriefCuts) {
      if (random_.one_in(3)) network.cut_next(Cut::kBoth);
      // Two cuts outlast the listener's grace, so that it fails its own calls: one that the
      // dialler does not see, and a silent one within a handshake.
      const Cut cut = random_.pick({Cut::kBoth, Cut::kBoth, Cut::kDialler, Cut::kSilent});
      return network.cut_one(cut, /*spare_handshakes=*/cut == Cut::kSilent);
    }
    const Cut cut = random_.pick({Cut::kBoth, Cut::kDialler, Cut::kListener, Cut::kSilent});
    switch (random_.below(7)) {
      case 0:
        return network.cut_next(cut);
      case 1:
        return network.cut_one(cut);
      case 2:
        return network.cut_all_of(*some_member().host, cut);
      case 3:
        return partition(*some_member().host);
      case 4:
        return freeze(some_member());
      case 5: {
        Member& member = some_member();
        network.cut_all_of(*member.host, Cut::kSilent);
        return stop(member);
      }
      default:
        return stop(some_member());
    }
  }

  TimePoint end_of_outage() {
    const Duration most = setting_.climate == Climate::kPause
                              ? setting_.dead_after * 11 / 20
                              : random_.pick<Duration>({5ms, 1s, 2 * setting_.dead_after});
    const TimePoint end = world_.now + random_.up_to(most);
    healed_at_ = std::max(healed_at_, end);
    return end;
  }

  void partition(const Host& host) {
    const TimePoint end = end_of_outage();
    world_.trace("{} is partitioned for {:g} s", host.name, in_seconds(end - world_.now));
    for (const Member& other : members_) {
      if (!random_.one_in(3)) stage_.network.block(host, *other.host, end);
      if (!random_.one_in(3)) stage_.network.block(*other.host, host, end);
    }
  }

  void freeze(const Member& member) {
    if (!can_act(member)) return;
    Host& host = *member.host;
    host.frozen_until = end_of_outage();
    world_.trace("{} freezes for {:g} s", host.name, in_seconds(host.frozen_until - world_.now));
  }

  void stop(Member& member) {
    if (!can_act(member)) return;
    if (random_.one_in(2)) return kill(member);
    world_.trace("{} closes", member.host->name);
    member.node->say_goodbye();
    at(world_.now + random_.up_to(kLinger), [this, &member] {
      member.node->disconnect();
      kill(member);
    });
  }

  void kill(Member& member) {
    world_.trace("{} is gone", member.host->name);
    stage_.ledger.on_death(member.node->instance(),
                           setting_.climate == Climate::kKills ? world_.now + 1s : kNever);
    member.node.reset();
    at(end_of_outage(), [this, &member] { start(member); });
  }

  void heal() {
    stage_.network.defuse();
    run_until(world_.now + kLinger);
    run_until(std::max(world_.now, healed_at_));
    world_.trace("the faults are over");
    // A connection that broke in silence may pass for a live one until then.
    if (may_lose_calls()) run_until(world_.now + kHandshakeTimeout + setting_.dead_after);
    await_calls();
  }

  void await_calls() {
    const TimePoint end = world_.now + kLongTimeout;
    while (const Record* record = stage_.ledger.first_open()) {
      require(world_.now < end, "call {} hangs", record->number);
      run_until(world_.now + 50ms);
    }
  }

  // A call as large as the window goes only if all of that function's credit has come back.
  void demand_progress() {
    for (const Member& caller : members_) {
      for (const Member& server : members_) {
        if (&caller == &server) continue;
        for (const std::string_view function : kFunctions) {
          caller.node->call({server.host->name, function, setting_.window});
        }
      }
    }
    await_calls();
    run_until(world_.now + setting_.dead_after / 4);
    for (const Member& member : members_) member.node->check_at_rest();
  }

  const Setting setting_;
  Stage stage_;
  World& world_ = stage_.world;
  Random& random_ = world_.random;
  std::vector<Member> members_;
  std::multimap<TimePoint, std::function<void()>> agenda_;
  std::vector<TimePoint> busy_times_;
  TimePoint healed_at_;
  std::uint64_t faults_ = 0;
  std::uint64_t steps_ = 0;
};

}  // namespace

SharedCounter run_scenario(std::uint64_t seed, bool is_traced) {
  Random random(Random(seed).next());
  const Setting setting(random);
  return Scenario(random, setting, is_traced).run();
}

}  // namespace oxcart::rpc::simulator
