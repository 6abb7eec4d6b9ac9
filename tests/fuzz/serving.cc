// The requests of sessions, streams and topics, against a real `Peer` behind a socket of its own.
// An input is a script of what a caller does. The caller is a bare node, so it can send any bytes.

#include <unistd.h>

#include <array>
#include <atomic>
#include <numeric>
#include <optional>
#include <thread>
#include <tuple>
#include <utility>
#include <vector>

#include "codec/decoder.h"
#include "codec/encoder.h"
#include "oxcart/generator.h"
#include "oxcart/peer.h"
#include "oxcart/rpc/node.h"
#include "runtime/service_router.h"
#include "state/session_messages.h"
#include "support.h"
#include "topics/messages.h"

namespace oxcart::fuzz {
namespace {

using namespace std::chrono_literals;
using rpc::CallMode;
using Verb = wire::SessionTrailer::Verb;

constexpr int kMostSteps = 48;
constexpr Duration kPatience = 10s;
constexpr std::int64_t kMostItems = 140;  // A few more than a window holds.
constexpr std::int64_t kMostRows = 3;
constexpr std::int64_t kStepRows = 2;
constexpr std::size_t kMostSessions = 3;

enum FunctionId : std::uint8_t { kSum, kRows, kObject, kCount, kSteps, kPlain, kPing };
constexpr std::array<std::string_view, 7> kNames{
    "sum", "rows", "object", "count", "steps", "plain", "oxcart/ping/inspector"};
constexpr std::array<std::string_view, 6> kTopicVerbs{"poll",  "fetch", "join",
                                                      "route", "have",  "pieces"};
// In a topic's request, it stands for the publisher's random id.
constexpr std::uint64_t kPublisherId = 0xf1f1'f1f1'f1f1'f1f1;
constexpr std::string_view kEndOfPart = "\xf7\xf8";
constexpr std::size_t kLargeValueBytes = 300 << 10;

// Each is followed by a byte that picks a function, a verb or an earlier call, but for the last
// two.
enum Action : std::uint8_t {
  kBytes,      // A mode, and the body.
  kArguments,  // A mode, a number, the rows of its array or 0, and bytes to end the body with.
  kAwait,
  kCancel,
  kRead,  // The number of items.
  kUndefine,
  kAskTopic,  // A mode, and the body.
  kLeave,
  kPublish,  // What a subscriber gets: a source, and then the head and the bytes of each piece.
  kActions,
};

// What the server's handlers have seen.
struct Tally {
  std::atomic<std::uint64_t> closes{0};
  std::atomic<int> generators{0};
};

class Running {
 public:
  explicit Running(std::atomic<int>& count) : count_(count) { ++count_; }
  Running(const Running&) = delete;
  Running& operator=(const Running&) = delete;
  ~Running() { --count_; }

 private:
  std::atomic<int>& count_;
};

Generator<std::int64_t> count_to(std::int64_t end, Tally* tally) {
  const Running running(tally->generators);
  for (std::int64_t i = 0; i < std::min(end, kMostItems); ++i) co_yield i;
}

// Each row's state is the number of items that it has left.
std::tuple<Array, Array, Array> count_down(const Array& state) {
  std::vector<std::int64_t> left = state.to_vector<std::int64_t>();
  std::vector<bool> is_done(left.size());
  for (std::size_t i = 0; i < left.size(); ++i) {
    left[i] = std::clamp<std::int64_t>(left[i], 1, kMostItems) - 1;
    is_done[i] = left[i] == 0;
  }
  return {Array::of(left), Array::of(left), Array::of(is_done)};
}

void define_all(Peer& server, Tally& tally) {
  const OnClose on_close = [&tally](const std::vector<std::int64_t>& slots, EndReason) {
    for (const std::int64_t slot : slots) {
      require(slot >= 0 && std::cmp_less(slot, kMostSessions * kMostRows), "slots are reused");
    }
    ++tally.closes;
  };
  const auto state = [&on_close](InitialState initial) {
    return State{std::move(initial), 0, kMostSessions, std::nullopt, on_close};
  };
  const Batching cat{.max_size = kMostRows, .max_wait = 0s, .mode = JoinMode::kCat};
  server.define("sum", [](std::int64_t sum, std::int64_t x) { return std::pair(sum ^ x, sum); },
                {.state = state(std::int64_t{0})});
  // The argument becomes the state, whether or not it suits that.
  server.define("rows", [](const Array& last, const Array& x) { return std::pair(x, last); },
                {.batch = cat, .state = state(Array::zeros<std::int64_t>({}))});
  server.define("object", [](const Tree& objects, const Array& x) { return std::pair(objects, x); },
                {.batch = cat, .state = state([] { return std::make_shared<int>(); })});
  server.define("count", [&tally](std::int64_t end) { return count_to(end, &tally); });
  server.define("steps",
                Steps{[](const Array& left) { return left; },
                      [](const Array& left) { return count_down(left); }},
                {.batch = Batching{.max_size = kStepRows, .max_wait = 0s}});
  server.define("plain", [](std::int64_t x) { return x; });
}

// It tells one subscriber of a large value, and answers its requests with the script's bytes.
class ScriptedPublisher final : public rpc::Service {
 public:
  void load(std::string_view script, const std::string& name) {
    const Lock lock(mutex_);
    script_ = script;
    notice_ = wire::Notice{{1, 1, 1}, {}, name, {{wire::kTopicPieces, kLargeValueBytes}}};
  }

 private:
  void on_request(std::string_view function, std::unique_ptr<rpc::Request> request) override {
    const Lock lock(mutex_);
    Input in(script_);
    const std::string_view source = in.take_until(kEndOfPart);
    if (function == "oxcart/poll/topics" && notice_) {
      request->reply(wire::write(*std::exchange(notice_, std::nullopt)).payload());
    } else if (function == "oxcart/route/topics") {
      request->reply({{}, source, {}});
    } else if (function == "oxcart/pieces/topics") {
      while (!in.empty() && !request->item_flow().is_paused()) {
        const std::string_view head = in.take_until(kEndOfPart);
        const std::array blocks{in.take_until(kEndOfPart)};
        request->send_item({{}, head, std::span(blocks).first(blocks[0].empty() ? 0 : 1)});
      }
      request->reply({});
    }
  }
  void on_abandoned(std::size_t) override {}
  void on_resumed() override {}

  Mutex mutex_;
  std::string script_ OXCART_GUARDED_BY(mutex_);
  std::optional<wire::Notice> notice_ OXCART_GUARDED_BY(mutex_);
};

// One life of the caller.
class Caller {
 public:
  explicit Caller(const std::string& address)
      : node_({.shared_memory = false, .spin = false}, publisher_), bound_(reach(address)) {}

  void send(std::uint8_t function, std::uint8_t mode, const rpc::Payload& payload) {
    const std::string_view name = kNames.at(function % kNames.size());
    switch (static_cast<CallMode>(mode % 4)) {
      case CallMode::kCall:
        return calls_.push_back(node_.submit("server", name, payload, kPatience));
      case CallMode::kOpen:
        return calls_.push_back(node_.open("server", name, payload, kPatience));
      case CallMode::kInSession:
        return calls_.push_back(bound_.submit(name, payload, kPatience, nullptr, 0, nullptr));
      case CallMode::kStream:
        return streams_.push_back({node_.stream("server", name, payload, kPatience), name});
    }
  }

  // The server may hold these, so nothing waits for them.
  void ask_topic(std::uint8_t verb, std::uint8_t mode, std::string body) {
    const auto function = [](std::string_view name) {
      return ServiceRouter::function(name, wire::kTopicService);
    };
    const rpc::Message notice = node_.call("server", function("poll"),
                                           wire::write(wire::Poll{"t", {}}).payload(), kPatience);
    // A server that closes would wait for this second poll.
    const wire::Poll again{"t", wire::read_reply<wire::Notice>(notice).version};
    node_.submit("server", function("poll"), wire::write(again).payload(), kPatience);
    const std::size_t id = body.find(std::string(sizeof kPublisherId, '\xf1'));
    if (id != std::string::npos) notice.body.copy(&body[id], sizeof kPublisherId);
    const std::string name = function(kTopicVerbs.at(verb % kTopicVerbs.size()));
    if (mode % 2 == 0) {
      node_.submit("server", name, {{}, body, {}}, kPatience);
    } else {
      node_.stream("server", name, {{}, body, {}}, kPatience);
    }
  }

  void publish(Peer& server, std::string_view script) {
    publisher_->load(script, node_.name());
    try {
      server.subscribe(node_.name(), "t").wait(0, 20ms);
    } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch)
      // Most scripts hold no value.
    }
  }

  void await(std::uint8_t which) const {
    if (!calls_.empty()) check_end(calls_[which % calls_.size()]);
  }

  void cancel(std::uint8_t which) {
    if (which % 2 == 0 && !calls_.empty()) calls_[which / 2 % calls_.size()].cancel();
    if (which % 2 != 0 && !streams_.empty()) streams_[which / 2 % streams_.size()].reader.close();
  }

  void read(std::uint8_t which, int count) {
    if (streams_.empty()) return;
    ReadStream& stream = streams_[which % streams_.size()];
    for (; count > 0 && (!may_lack_row(stream) || stream.reader.is_ready()); --count) {
      stream.reader.wait();
      const std::optional<rpc::Message> item = stream.reader.take();
      if (!item) return check_end(stream.reader.call());
      const Tree tree = decode(*item, {});
      require(stream.function != "count" || from_tree<std::int64_t>(tree) == stream.taken++,
              "items come once each, in order");
    }
  }

  void await_all() const {
    for (const rpc::Future& call : calls_) check_end(call);
  }

 private:
  struct ReadStream {
    rpc::ItemReader reader;
    std::string_view function;
    std::int64_t taken = 0;
  };

  // The rows of `Steps` may all be held by streams that nobody reads.
  bool may_lack_row(const ReadStream& stream) const {
    const auto needs_row = [](const ReadStream& one) {
      return one.function == "steps" && !one.reader.call().done();
    };
    return needs_row(stream) && std::ranges::count_if(streams_, needs_row) > kStepRows;
  }

  rpc::BoundLink reach(const std::string& address) {
    node_.connect(address);
    const rpc::Future ping = node_.submit("server", kNames[kPing], {}, kPatience);
    check_end(ping);
    return rpc::BoundLink(ping);
  }

  static void check_end(const rpc::Future& call) {
    call.wait(kNever);
    const rpc::Error* const error = call.error();
    if (error == nullptr) return;
    require(error->kind() != ErrorKind::kTimeout, "no request hangs");
    require(error->kind() != ErrorKind::kPeerLost, "a bad request costs no more than itself");
  }

  const std::shared_ptr<ScriptedPublisher> publisher_ = std::make_shared<ScriptedPublisher>();
  rpc::Node node_;
  const rpc::BoundLink bound_;
  std::vector<rpc::Future> calls_;
  std::vector<ReadStream> streams_;
};

class Script {
 public:
  explicit Script(const std::string& address) : address_(server_.listen(address)) {
    define_all(server_, tally_);
    caller_.emplace(address_);
  }

  void step(Input in) {
    const auto action = static_cast<Action>(in.byte() % kActions);
    const std::uint8_t which = in.byte();
    const std::uint8_t mode = in.byte();
    switch (action) {
      case kBytes:
        return caller_.value().send(which, mode, {{}, in.rest(), {}});
      case kArguments:
        return send_arguments(which, mode, in);
      case kAwait:
        return caller_.value().await(which);
      case kCancel:
        return caller_.value().cancel(which);
      case kRead:
        return caller_.value().read(which, mode);
      case kUndefine:
        return undefine(which % kPing);
      case kAskTopic:
        if (!std::exchange(has_topic_, true)) {
          server_.publish("t", std::string(kLargeValueBytes, 'x'));
        }
        return caller_.value().ask_topic(which, mode, std::string(in.rest()));
      case kPublish:
        return caller_.value().publish(server_, in.rest());
      case kLeave:
      case kActions:
        caller_.emplace(address_);
    }
  }

  void finish() {
    caller_.value().await_all();
    caller_.reset();
    for (const TimePoint until = Clock::now() + kPatience; !is_at_rest();) {
      require(Clock::now() < until,
              "each session, stream and member ends once, when its caller goes");
      std::this_thread::sleep_for(50us);
    }
  }

 private:
  void send_arguments(std::uint8_t function, std::uint8_t mode, Input& in) {
    const std::int64_t number = in.byte();
    const std::vector<std::int64_t> rows(in.byte() % (kMostRows + 2), number);
    const Tree arguments =
        rows.empty() ? detail::arguments_of(number) : detail::arguments_of(Array::of(rows));
    Encoder encoder(1 << 20);
    rpc::Payload payload = encoder.encode(arguments);
    encoder.append(payload, in.rest());
    caller_.value().send(function, mode, payload);
  }

  // Its statistics go with it, so its sessions are counted first.
  void undefine(std::size_t function) {
    if (std::exchange(is_undefined_.at(function), true)) return;
    caller_.value().await_all();
    const FunctionStats stats = server_.stats().functions.at(std::string(kNames.at(function)));
    fewest_forgotten_ += stats.sessions + ended(stats);
    server_.undefine(kNames.at(function));
  }

  static std::uint64_t ended(const FunctionStats& stats) {
    return std::reduce(stats.sessions_ended.begin(), stats.sessions_ended.end());
  }

  bool is_at_rest() const {
    if (has_topic_ && server_.stats().topics.at("t").hosts > 0) return false;
    std::uint64_t opened = fewest_forgotten_;
    for (const auto& [name, stats] : server_.stats().functions) {
      if (is_undefined_.at(std::ranges::find(kNames, name) - kNames.begin())) continue;
      if (stats.sessions + stats.streams + stats.queued + stats.running > 0) return false;
      opened += ended(stats);
    }
    // An open that was cancelled may have been on its way to a function that was undefined.
    const bool is_exact = std::ranges::count(is_undefined_, true) == 0;
    return tally_.generators == 0 && (is_exact ? tally_.closes == opened : tally_.closes >= opened);
  }

  Tally tally_;
  Peer server_{{.name = "server", .token = "", .spin = false}};
  const std::string address_;
  std::optional<Caller> caller_;
  std::array<bool, kNames.size()> is_undefined_{};
  bool has_topic_ = false;
  std::uint64_t fewest_forgotten_ = 0;  // Sessions of functions that were undefined.
};

std::string step(std::initializer_list<std::uint8_t> start, std::string_view rest = {}) {
  return std::string(start.begin(), start.end()).append(rest).append(kEndOfStep);
}

std::vector<std::string> seeds() {
  const auto open = [](FunctionId function, std::uint64_t session, std::uint64_t rows) {
    return step({kBytes, function, 2}, wire::write(wire::OpenSession{session, rows}).body);
  };
  const auto trailer = [](Verb verb) { return wire::write(wire::SessionTrailer{1, verb}).body; };
  const auto life = [&](FunctionId function, std::uint8_t rows, std::uint8_t array_rows) {
    const std::string call = step({kArguments, function, 3, 7, array_rows}, trailer(Verb::kCall));
    std::string mask(rows, '\0');
    mask.front() = 1;
    return open(function, 1, rows) + call + call +
           step({kBytes, function, 3}, mask + trailer(Verb::kReset)) + call + step({kAwait, 4}) +
           call + step({kCancel, 10}) + call;
  };
  const auto close = [&](FunctionId function) {
    return step({kBytes, function, 3}, trailer(Verb::kClose));
  };
  const auto stream = [](FunctionId function, std::uint8_t items) {
    return step({kArguments, function, 1, items, 0});
  };
  const auto ask = [](const auto& request, std::uint8_t mode = 0) {
    const auto verb = std::ranges::find(kTopicVerbs, request.kVerb) - kTopicVerbs.begin();
    return step({kAskTopic, static_cast<std::uint8_t>(verb), mode}, wire::write(request).body);
  };
  const auto part = [](const auto& message, std::string_view bytes = {}) {
    const std::string head = wire::write(message).body.append(kEndOfPart);
    return bytes.empty() ? head : head + std::string(bytes).append(kEndOfPart);
  };
  const TopicVersion none{kPublisherId, 0, 0};
  return {ask(wire::Join{"t", 1, 9}) + ask(wire::Join{"t", 2, 9}) + ask(wire::Route{"t", 1, none}) +
              ask(wire::Route{"t", 2, none}) + ask(wire::Pieces{"t", none, 1, 5}, 1) +
              ask(wire::Have{"t", 1, {kPublisherId, 1, 1}}) + ask(wire::Join{"t", 1, 8}) +
              ask(wire::Fetch{"t", none, {}}),
          step({kPublish, 0, 0}, part(wire::Source{}) +
                                     part(wire::Piece{{1, 1, 1}, 5, 0}, {"\1\0", 2}) +
                                     part(wire::Piece{{1, 1, 1}, 5, 2}, {"\1\0\0", 3})) +
              step({kPublish, 0, 0}, part(wire::Source{wire::Source::kOwnHost})) +
              step({kPublish, 0, 0}, part(wire::Source{wire::Source::kRelay, "p", 1})),
          life(kSum, 1, 0) + close(kSum) + life(kSum, 1, 0),
          life(kRows, 2, 2) + open(kRows, 2, 3) + open(kRows, 3, 1) + close(kRows) +
              open(kRows, 4, 1) + open(kRows, 5, 1),
          life(kObject, 2, 2) + step({kLeave}) + life(kObject, 1, 1) + step({kUndefine, kObject}),
          stream(kCount, 200) + stream(kCount, 3) + step({kRead, 1, 9}) + step({kRead, 0, 40}) +
              step({kUndefine, kCount}) + step({kCancel, 1}),
          stream(kSteps, 200) + stream(kSteps, 3) + step({kRead, 1, 9}) + stream(kSteps, 200) +
              stream(kSteps, 9) + stream(kPlain, 1) + step({kRead, 4, 1}) + step({kRead, 0, 40}) +
              step({kCancel, 1}) + step({kLeave})};
}

void run(Input in) {
  const std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("oxcart-fuzz-" + std::to_string(getpid()));
  Script script("unix://" + path.string());
  for (int left = kMostSteps; left > 0 && !in.empty(); --left) {
    script.step(Input(in.take_until(kEndOfStep)));
  }
  script.finish();
}

}  // namespace
}  // namespace oxcart::fuzz

int LLVMFuzzerInitialize(int* argc, char*** argv) {
  oxcart::fuzz::plant(oxcart::fuzz::seeds(), *argc, *argv);
  return 0;
}

int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  oxcart::fuzz::run({data, size});
  return 0;
}
