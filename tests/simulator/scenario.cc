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
  kBriefCuts,  ///< No call is lost to a cut that heals at once.
  kPause,      ///< No call is lost to one freeze or partition well within `dead_after`.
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
  std::uint64_t window;  ///< The largest of the nodes' windows.
  Duration dead_after;   ///< The longest that any node has.
  Duration span;         ///< How long calls and faults go on.
  Network::Conditions network;
};

/// A name, and the process that has it now.
struct NodeSlot {
  Host* host;
  bool listens;
  std::vector<Address> dials{};
  std::unique_ptr<FakeNode> node{};
};

class CallScenario {
 public:
  CallScenario(Random random, const Setting& setting, bool is_traced)
      : setting_(setting), cluster_{{random, is_traced}, {cluster_.world, setting.network}} {}

  Totals run() {
    world_.trace("Climate {}, window {}, dead_after {:g} s", static_cast<int>(setting_.climate),
                 setting_.window, in_seconds(setting_.dead_after));
    create_nodes();
    schedule_calls();
    schedule_faults();
    run_until(TimePoint(setting_.span));
    heal();
    demand_progress();
    Totals totals = cluster_.ledger.totals();
    totals.insert({{"faults", faults_}, {"resumes", cluster_.resumes}, {"steps", steps_}});
    return totals;
  }

 private:
  void at(TimePoint time, std::function<void()> action) {
    agenda_.emplace(time, std::move(action));
  }
  TimePoint some_time() { return TimePoint(random_.up_to(setting_.span)); }
  NodeSlot& some_slot() { return slots_[random_.below(slots_.size())]; }
  bool may_lose_calls() const { return setting_.climate >= Climate::kKills; }

  bool can_act(const NodeSlot& slot) const {
    return slot.node && !slot.node->is_closing() && world_.now > slot.host->frozen_until;
  }

  void run_until(TimePoint end) {
    for (;;) {
      TimePoint next = agenda_.empty() ? kNever : agenda_.begin()->first;
      FakeNode* woken = nullptr;
      for (const NodeSlot& slot : slots_) {
        const TimePoint time = std::max(slot.host->wake_at, slot.host->frozen_until);
        if (!slot.node || time > next) continue;
        next = time;
        woken = slot.node.get();
      }
      if (next > end) break;
      require(++steps_ < kMostSteps, "the nodes spin");
      world_.now = std::max(world_.now, next);
      woken != nullptr ? woken->step() : agenda_.extract(agenda_.begin()).mapped()();
    }
    world_.now = end;
  }

  // Everyone dials the hub. Other links come from discovery, or from dialling that crosses.
  void create_nodes() {
    for (const std::string_view name : {"hub", "model-0", "model-1", "client", "outbound"}) {
      if (slots_.size() >= 2 && random_.one_in(3)) continue;
      slots_.push_back({&cluster_.network.add_host(std::string(name)), name != "outbound"});
    }
    for (NodeSlot& slot : slots_) {
      for (const NodeSlot& other : slots_) {
        if (&other == &slot || !other.listens) continue;
        if (&other == &slots_.front() || random_.one_in(5)) {
          slot.dials.push_back(other.host->address);
        }
      }
      at(random_.one_in(8) ? some_time() : TimePoint(), [this, &slot] { start(slot); });
    }
  }

  void start(NodeSlot& slot) {
    Hello hello{slot.host->name, random_.next()};
    hello.limits.max_queued_bytes = random_.one_in(4) ? setting_.window / 2 : setting_.window;
    hello.limits.dead_after = random_.one_in(8) ? setting_.dead_after * 3 / 4 : setting_.dead_after;
    hello.limits.handshake_timeout = kHandshakeTimeout;
    // Shared memory cannot resume, so a cut there does lose calls.
    if (setting_.climate != Climate::kBriefCuts && random_.one_in(3)) {
      hello.features = kFeatureSharedMemory;
    }
    if (!random_.one_in(6)) hello.features |= kFeatureGrants;
    if (!random_.one_in(10)) hello.features |= kFeatureStreams;
    hello.limits.max_total_queued_bytes = setting_.window * random_.pick({1, 2, 8, 400}) / 4;
    world_.trace("{} starts as {:x}, with features {}", hello.name, hello.instance, hello.features);
    slot.node = std::make_unique<FakeNode>(cluster_, *slot.host, std::move(hello));
    if (slot.listens) slot.node->listen();
    for (const Address& address : slot.dials) slot.node->connect(address);
  }

  std::size_t some_size() {
    if (setting_.has_long_messages && random_.one_in(12)) {
      return kMaxContentBytes - 100 + random_.below(random_.pick({200, 400'000}));
    }
    return random_.below(random_.pick({1, 100, 100, 1000, 4000}));
  }

  // A window holds 128 short items, or two long ones.
  void plan_items(Plan& plan) {
    const bool has_many = random_.one_in(6);
    plan.item_bytes.resize(has_many ? 120 + random_.below(60) : random_.below(8));
    for (std::size_t& bytes : plan.item_bytes) {
      const bool is_long = setting_.has_long_messages && random_.one_in(8);
      bytes = has_many ? random_.below(10) : is_long ? random_.below(600'000) : some_size();
    }
    plan.item_pause = has_many ? 0ms : random_.pick<Duration>({0ms, 1ms, 100ms});
    plan.read_pause = random_.pick<Duration>({0ms, 20ms, 1s});
  }

  void call(const NodeSlot& caller, const std::string& to, std::string_view function,
            CallMode mode) {
    if (!can_act(caller)) return;
    const Duration timeout = random_.pick<Duration>({1ms, 50ms, 2s, kLongTimeout, kLongTimeout});
    Plan plan{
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
        .mode = mode,
        .is_posted = mode == CallMode::kInSession && random_.one_in(6),
    };
    if (plan.is_posted) plan.deadline = kNever;
    if (mode == CallMode::kStream) plan_items(plan);
    caller.node->call(std::move(plan));
  }

  // Its calls go on until the faults end, so that some are made while its link is cut or gone.
  void schedule_session(const NodeSlot& caller, const std::string& to, std::string_view function,
                        TimePoint start) {
    at(start, [this, &caller, to, function] { call(caller, to, function, CallMode::kOpen); });
    for (std::uint64_t bursts = 1 + random_.below(4); bursts > 0; --bursts) {
      const TimePoint time = start + random_.up_to(TimePoint(setting_.span) - start);
      busy_times_.push_back(time);
      for (std::uint64_t calls = 1 + random_.below(4); calls > 0; --calls) {
        at(time + random_.up_to(5ms),
           [this, &caller] { call(caller, {}, {}, CallMode::kInSession); });
      }
    }
  }

  // Calls come in bursts, so that they meet in queues and run out of credit.
  void schedule_calls() {
    for (std::uint64_t bursts = 2 + random_.below(10); bursts > 0; --bursts) {
      const NodeSlot& caller = some_slot();
      const NodeSlot& server = some_slot();
      if (&caller == &server) continue;
      const bool has_glob = !caller.host->name.starts_with("model") && random_.one_in(5);
      const std::string to = has_glob ? "model-*" : server.host->name;
      const std::string_view usual = kFunctions.at(random_.below(kFunctions.size()));
      const TimePoint start = some_time();
      const auto length = random_.pick<Duration>({0ms, 5ms, 100ms});
      const bool has_streams = random_.one_in(3);
      busy_times_.push_back(start);
      if (random_.one_in(4)) schedule_session(caller, to, usual, start);
      for (std::uint64_t calls = 1 + random_.below(12); calls > 0; --calls) {
        const std::string_view function =
            random_.one_in(4) ? kFunctions.at(random_.below(kFunctions.size())) : usual;
        const TimePoint time = start + random_.up_to(length);
        const CallMode mode =
            has_streams && random_.one_in(2) ? CallMode::kStream : CallMode::kCall;
        at(time, [this, &caller, to, function, mode] { call(caller, to, function, mode); });
        if (!random_.one_in(6)) continue;
        at(time + random_.up_to(mode == CallMode::kStream ? 200ms : 10ms), [this, &caller] {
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
    Network& network = cluster_.network;
    if (setting_.climate == Climate::kPause) {
      return random_.one_in(2) ? freeze(some_slot()) : partition(*some_slot().host);
    }
    if (setting_.climate == Climate::kKills) return stop(some_slot());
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
        return network.cut_all_of(*some_slot().host, cut);
      case 3:
        return partition(*some_slot().host);
      case 4:
        return freeze(some_slot());
      case 5: {
        NodeSlot& slot = some_slot();
        network.cut_all_of(*slot.host, Cut::kSilent);
        return stop(slot);
      }
      default:
        return stop(some_slot());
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
    for (const NodeSlot& other : slots_) {
      if (!random_.one_in(3)) cluster_.network.block(host, *other.host, end);
      if (!random_.one_in(3)) cluster_.network.block(*other.host, host, end);
    }
  }

  void freeze(const NodeSlot& slot) {
    if (!can_act(slot)) return;
    Host& host = *slot.host;
    host.frozen_until = end_of_outage();
    world_.trace("{} freezes for {:g} s", host.name, in_seconds(host.frozen_until - world_.now));
  }

  void stop(NodeSlot& slot) {
    if (!can_act(slot)) return;
    if (random_.one_in(2)) return kill(slot);
    world_.trace("{} closes", slot.host->name);
    slot.node->say_goodbye();
    at(world_.now + random_.up_to(kLinger), [this, &slot] {
      slot.node->disconnect();
      kill(slot);
    });
  }

  void kill(NodeSlot& slot) {
    world_.trace("{} is gone", slot.host->name);
    cluster_.ledger.on_death(slot.node->instance(),
                             setting_.climate == Climate::kKills ? world_.now + 1s : kNever);
    slot.node.reset();
    at(end_of_outage(), [this, &slot] { start(slot); });
  }

  void heal() {
    cluster_.network.defuse();
    run_until(world_.now + kLinger);
    run_until(std::max(world_.now, healed_at_));
    world_.trace("the faults are over");
    // A connection that broke in silence may pass for a live one until then.
    if (may_lose_calls()) run_until(world_.now + kHandshakeTimeout + setting_.dead_after);
    await_calls();
  }

  void await_calls() {
    const TimePoint end = world_.now + kLongTimeout;
    while (const Record* record = cluster_.ledger.first_open()) {
      require(world_.now < end, "call {} hangs", record->number);
      run_until(world_.now + 50ms);
    }
  }

  // A call as large as the window goes only if all of that function's credit has come back.
  void demand_progress() {
    for (const NodeSlot& caller : slots_) {
      for (const NodeSlot& server : slots_) {
        if (&caller == &server) continue;
        for (const std::string_view function : kFunctions) {
          caller.node->call({server.host->name, function, setting_.window});
        }
      }
    }
    await_calls();
    run_until(world_.now + setting_.dead_after / 4);
    for (const NodeSlot& slot : slots_) slot.node->check_at_rest();
  }

  const Setting setting_;
  Cluster cluster_;
  World& world_ = cluster_.world;
  Random& random_ = world_.random;
  std::vector<NodeSlot> slots_;
  std::multimap<TimePoint, std::function<void()>> agenda_;
  std::vector<TimePoint> busy_times_;
  TimePoint healed_at_;
  std::uint64_t faults_ = 0;
  std::uint64_t steps_ = 0;
};

}  // namespace

Totals run_call_scenario(std::uint64_t seed, bool is_traced) {
  Random random(Random(seed).next());
  const Setting setting(random);
  return CallScenario(random, setting, is_traced).run();
}

}  // namespace oxcart::rpc::simulator
