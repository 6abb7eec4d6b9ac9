#include "oxcart/rpc/node.h"

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <optional>
#include <utility>

#include "link/call_state.h"
#include "link/directory.h"
#include "link/node_state.h"
#include "link/resend.h"
#include "link/streaming_call.h"
#include "net/connector.h"
#include "net/endpoint.h"
#include "net/loop.h"
#include "os/memory.h"
#include "oxcart/base/mutex.h"
#include "oxcart/base/random.h"
#include "oxcart/rpc/recycling.h"

namespace oxcart::rpc {
namespace {

using namespace std::chrono_literals;
using Submission = Destination::Submission;

// How long `close` waits for a slow peer to read its last frames.
constexpr Duration kLinger = 250ms;
// How long the link to a process that has ended may take to close, and so give up its last replies.
constexpr Duration kClosesWithin = 100ms;
// Neighbours do not say when they have named all their matches, so a search that has just begun
// counts as complete once it has found none for this long.
constexpr Duration kSearchSettlesIn = 100ms;

void check_limits(const Limits& limits) {
  // Sums of sizes must not overflow, and an arena must fit the address space.
  constexpr std::uint64_t kLargest = std::uint64_t{1} << 44;
  constexpr std::uint64_t kFewestHandshakeBytes = 4096;
  if (limits.max_message_bytes == 0 || limits.max_queued_bytes == 0 ||
      limits.max_total_queued_bytes == 0 ||
      std::max({limits.max_message_bytes, limits.max_queued_bytes, limits.max_shared_bytes,
                limits.max_total_queued_bytes}) > kLargest) {
    throw std::invalid_argument("a limit in bytes must be positive, and at most 2**44");
  }
  if (std::min(limits.dead_after, limits.handshake_timeout) < Limits::kShortestDeadAfter) {
    throw std::invalid_argument("dead_after and handshake_timeout must be at least 0.01 s");
  }
  if (limits.max_connections == 0 || limits.max_handshakes == 0) {
    throw std::invalid_argument("max_connections and max_handshakes must be positive");
  }
  if (limits.max_handshake_bytes < kFewestHandshakeBytes) {
    throw std::invalid_argument(
        fmt::format("max_handshake_bytes must be at least {}", kFewestHandshakeBytes));
  }
}

NodeOptions checked(NodeOptions options) {
  constexpr std::size_t kShortestToken = 16;
  check_limits(options.limits);
  if (!options.token.empty() && options.token.size() < kShortestToken) {
    throw std::invalid_argument(fmt::format("a token needs {} characters or more", kShortestToken));
  }
  if (options.name.empty()) options.name = fmt::format("peer-{:016x}", random_id());
  check_peer_name(options.name);
  return options;
}

}  // namespace

class Node::Impl {
 public:
  Impl(NodeOptions options, std::shared_ptr<Service> service)
      : node_state(std::make_shared<NodeState>(checked(std::move(options)), std::move(service))),
        directory_owner(std::make_shared<Directory>(node_state)) {
    if (!node_state->service) throw std::invalid_argument("a node needs a service");
    loop.run([this] { connector_.emplace(loop, *node_state, directory, random_id()); });
  }

  void check_open() const {
    node_state->check_not_inherited();
    directory.check_open();
  }

  void on_io_thread(const std::function<void(Connector&)>& task) {
    check_open();
    const bool ran = loop.run([&] {
      directory.check_open();
      task(*connector_);
    });
    if (!ran) directory.check_open();
  }

  std::shared_ptr<CallState> submit(std::string_view to, Submission submission,
                                    std::uint32_t retries,
                                    std::shared_ptr<CallState> call = make_recycled<CallState>()) {
    using Route = Directory::Route;
    node_state->check_not_inherited();
    const std::string_view function = submission.terms.function;
    check_function_name(function);
    call->observation = node_state->observer.observe(function);
    const auto is_best = [&](const Destination& link) {
      return directory.is_best(link, to, submission.terms);
    };
    const bool is_to_self = to == node_state->options.name;
    std::shared_ptr<Resend> resend;  // The call may end, and drop it, while its payload is read.
    do {
      Route route = directory.route(to, submission.terms, retries > 0 && !is_to_self);
      call->destination = std::move(route.destination);
      if (is_to_self && !static_cast<Link&>(*call->destination).has_stream()) {
        on_io_thread([](Connector& connector) { connector.connect_to_self(); });
      }
      submission.is_best = nullptr;
      if (route.kind == Route::kBestMatch) submission.is_best = is_best;
      submission.terms.has_other_matches = route.has_other_matches;
      // Built-in services follow a peer's death themselves.
      if (route.kind != Route::kNamedLink && !resend && !is_reserved(function)) {
        submission.terms.is_routed = true;
        call->resend = resend = std::make_shared<Resend>(directory_owner, to, submission, retries);
        if (submission.payload->gifts.empty()) submission.payload = &resend->payload();
      }
    } while (!call->destination->submit(submission, call));
    return call;
  }

  template <typename Change>
  void change_functions(const Change& change) {
    node_state->check_not_inherited();
    if (!node_state->options.lists_functions) throw std::logic_error("the node lists no functions");
    const Lock in_order(listing_mutex_);
    Lock lock(node_state->functions_mutex);
    const std::vector<FunctionList::Change> changes = change(node_state->functions);
    lock.unlock();
    for (const auto& link : directory.links()) link->list_functions(changes);
  }

  // Closing, and waiting for members, are rare enough to poll for.
  template <typename Condition>
  void wait_while(const Condition& condition, TimePoint until, Interrupt interrupt) {
    Signal never;
    while (condition() && Clock::now() < until) {
      node_state->poller.wait(never, never.epoch(), std::min(until, Clock::now() + 1ms), nullptr);
      if (interrupt != nullptr) interrupt();
    }
  }

  void close(const Error& reason) {
    if (!directory.close(reason)) return;
    loop.run([this] { connector_->stop_connecting(); });
    for (const auto& destination : directory.destinations()) destination->say_goodbye(reason);
    wait_while([this] { return std::ranges::any_of(directory.links(), &Link::should_linger); },
               Clock::now() + kLinger, nullptr);
    loop.run([this, &reason] {
      for (const auto& link : directory.links()) link->disconnect(reason.what());
      node_state->poller.clear();
      connector_.reset();
    });
    loop.stop();
    node_state->poller.close();
    node_state->sweep.close();
  }

  const std::shared_ptr<NodeState> node_state;
  const std::shared_ptr<Directory> directory_owner;  // For calls, which may outlive the node.
  Directory& directory = *directory_owner;
  Loop loop;
  std::atomic<bool> is_listening{false};
  std::atomic<TimePoint> last_connect{TimePoint()};

 private:
  Mutex listing_mutex_;  // Links must hear of changes in the order that they were made.
  std::optional<Connector> connector_;
};

Node::Node(NodeOptions options, std::shared_ptr<Service> service)
    : impl_(std::make_unique<Impl>(std::move(options), std::move(service))) {}

Node::~Node() {
  if (inherited()) {
    std::ignore = impl_.release();  // Its locks may be held by threads that the child lacks.
    return;
  }
  close(Error(ErrorKind::kOther, fmt::format("the peer '{}' is closed", name())));
}

const std::string& Node::name() const { return impl_->node_state->options.name; }

bool Node::inherited() const { return impl_->node_state->inherited(); }

void Node::check_open() const { impl_->check_open(); }

std::string Node::listen(std::string_view address, std::string_view advertise) {
  const Address parsed = Address::parse(address);
  const Endpoint endpoint = parsed.is_unix() ? Endpoint::of_path(parsed.path)
                                             : resolve(parsed, /*numeric_only=*/false).front();
  if (!parsed.is_unix() && !endpoint.is_loopback() && !impl_->node_state->tls &&
      !impl_->node_state->options.insecure) {
    throw std::invalid_argument(fmt::format(
        "{} is beyond loopback, and anyone who reaches it could call this peer. Give "
        "it a token, or set OXCART_TOKEN. On a network that you trust, pass insecure=True",
        parsed.to_string()));
  }
  Address bound;
  impl_->on_io_thread(
      [&](Connector& connector) { bound = connector.listen(parsed, endpoint, advertise); });
  impl_->is_listening = true;
  return bound.to_string();
}

bool Node::is_listening() const { return impl_->is_listening.load(); }

void Node::connect(std::string_view address) {
  const Address parsed = Address::parse(address);
  if (!parsed.is_unix() && parsed.port == 0) {
    throw std::invalid_argument(fmt::format(
        "cannot dial {}: port 0 is for listening. Use the address that listen() returned",
        parsed.to_string()));
  }
  impl_->on_io_thread([&](Connector& connector) { connector.connect(parsed); });
  impl_->last_connect = Clock::now();
}

DialStatus Node::dial_status(std::string_view address) const {
  const Address parsed = Address::parse(address);
  DialStatus status;
  impl_->on_io_thread([&](Connector& connector) { status = connector.dial_status(parsed); });
  return status;
}

void Node::add_functions(std::span<const ListedFunction> functions) {
  for (const ListedFunction& function : functions) check_function_name(function.name);
  impl_->change_functions([&](FunctionList& list) { return list.add(functions); });
}

void Node::remove_function(std::string_view function) {
  check_function_name(function);
  impl_->change_functions([&](FunctionList& list) { return list.remove(function); });
}

Future Node::submit(std::string_view to, std::string_view function, const Payload& payload,
                    Duration timeout, Interrupt interrupt, std::int32_t priority,
                    std::uint32_t retries) {
  return Future(impl_->submit(
      to, Submission::of(function, payload, timeout, interrupt, priority, CallMode::kCall),
      retries));
}

ItemReader Node::stream(std::string_view to, std::string_view function, const Payload& payload,
                        Duration timeout, Interrupt interrupt, std::int32_t priority,
                        std::uint32_t retries) {
  auto call = std::make_shared<StreamingCall>(timeout);
  call->FutureState::on_done([ending = call.get()] { ending->run_callbacks(); });
  impl_->submit(to,
                Submission::of(function, payload, timeout, interrupt, priority, CallMode::kStream),
                retries, call);
  return ItemReader(std::move(call));
}

Future Node::open(std::string_view to, std::string_view function, const Payload& payload,
                  Duration timeout, Interrupt interrupt, std::int32_t priority,
                  std::uint32_t retries) {
  return Future(impl_->submit(
      to, Submission::of(function, payload, timeout, interrupt, priority, CallMode::kOpen),
      retries));
}

Message Node::call(std::string_view to, std::string_view function, const Payload& payload,
                   Duration timeout, Interrupt interrupt, std::int32_t priority,
                   std::uint32_t retries) {
  const std::shared_ptr<CallState> call =
      impl_->submit(to,
                    Submission::of(function, payload, timeout, interrupt, priority, CallMode::kCall,
                                   Blocks::kBorrowed),
                    retries);
  try {
    call->wait(kNever, interrupt);
  } catch (...) {
    call->cancel();
    call->destination->copy_borrowed(call->id);
    throw;
  }
  if (!payload.blocks.empty()) call->destination->copy_borrowed(call->id);
  return std::move(call->reply());
}

std::vector<std::string> Node::members(std::string_view pattern, std::size_t at_least,
                                       Duration timeout, Interrupt interrupt) {
  impl_->node_state->check_not_inherited();
  Directory::Members found = impl_->directory.members(pattern);
  TimePoint settled;
  if (found.sought_since) {
    settled = std::max(*found.sought_since, impl_->last_connect.load()) + kSearchSettlesIn;
  }
  const auto is_incomplete = [&] {
    const std::size_t before = std::exchange(found, impl_->directory.members(pattern)).names.size();
    const TimePoint now = Clock::now();
    if (found.names.size() > before && now < settled) settled = now + kSearchSettlesIn;
    return found.names.size() < at_least || now < settled;
  };
  impl_->wait_while(is_incomplete, after(Clock::now(), timeout), interrupt);
  if (found.names.size() < at_least) {
    std::string why;
    impl_->on_io_thread(
        [&](Connector& connector) { why = connector.why_unlinked(std::string(pattern)); });
    throw Error(ErrorKind::kTimeout,
                fmt::format("{} of {} peers that match '{}' were live after {:g} s: {}",
                            found.names.size(), at_least, pattern, in_seconds(timeout), why));
  }
  std::ranges::sort(found.names);
  return std::move(found.names);
}

void Node::supervise(const std::string& group, std::span<const std::string> replicas,
                     bool resends) {
  impl_->check_open();
  impl_->node_state->supervision.add(group, replicas, resends);
}

void Node::report_start(const std::string& replica, std::string_view address) {
  const Address parsed = Address::parse(address);
  impl_->on_io_thread([&](Connector& connector) {
    if (!impl_->node_state->supervision.has_ended(replica))
      connector.connect_supervised(replica, parsed);
  });
}

std::uint64_t Node::report_exit(const std::string& replica, const std::string& cause) {
  impl_->on_io_thread([&](Connector& connector) { connector.connect_supervised(replica, {}); });
  impl_->node_state->supervision.set_last_exit(replica, cause);
  const std::shared_ptr<Link> link = impl_->directory.find(replica);
  if (!link) return 0;
  impl_->wait_while([&] { return link->stats().has_value(); }, Clock::now() + kClosesWithin,
                    nullptr);
  link->on_exit(cause);
  NodeStats stats;
  link->add_to(stats);
  std::uint64_t succeeded = 0;
  for (const auto& [function, calls] : stats.calls) succeeded += calls.succeeded;
  return succeeded;
}

void Node::report_end(const std::string& name, const Error& reason) {
  impl_->check_open();
  impl_->directory.end_supervised(name, reason);
  impl_->on_io_thread([&](Connector& connector) { connector.connect_supervised(name, {}); });
}

Block Node::allocate(std::string_view to, std::size_t size) {
  impl_->check_open();
  const std::shared_ptr<Link> link = impl_->directory.find(to);
  const Block shared = link ? link->allocate(size) : Block();
  return shared.data ? shared : allocate_block(size);
}

NodeStats Node::stats() const {
  impl_->node_state->check_not_inherited();
  NodeStats stats = impl_->directory.stats();
  stats.uptime = Clock::now() - impl_->node_state->born;
  stats.calls_refused = impl_->node_state->refused.load();
  stats.calls_waiting = impl_->node_state->budget.waiting();
  return stats;
}

std::optional<LinkStats> Node::link(std::string_view name) const {
  impl_->node_state->check_not_inherited();
  const std::shared_ptr<Link> link = impl_->directory.find(name);
  return link ? link->stats() : std::nullopt;
}

void Node::observe_calls(std::shared_ptr<CallObserver> observer) {
  impl_->node_state->check_not_inherited();
  impl_->node_state->observer.set(std::move(observer));
}

void Node::drain(TimePoint until, Interrupt interrupt) {
  if (inherited()) return;
  impl_->node_state->draining = true;
  impl_->node_state->sweep.ring_by(Clock::now());  // It tells the other peers.
  impl_->wait_while(
      [this] {
        return std::ranges::any_of(impl_->directory.destinations(), &Destination::is_busy);
      },
      until, interrupt);
}

void Node::close(const Error& reason) {
  if (!inherited()) impl_->close(reason);
}

// A forked child must leave the poller alone: it would take the parent's input from the rings, and
// write to descriptor numbers that have been reused.

void Node::wait(Signal& signal, std::uint32_t seen, TimePoint until) {
  impl_->node_state->check_not_inherited();
  impl_->node_state->poller.wait(signal, seen, until, nullptr);
}

void Node::notify_one(Signal& signal) {
  if (!inherited()) impl_->node_state->poller.notify_one(signal);
}

void Node::notify_all(Signal& signal) {
  if (!inherited()) impl_->node_state->poller.notify_all(signal);
}

void Node::poll() {
  if (!inherited()) impl_->node_state->poller.poll();
}

void Node::step_away() {
  if (!inherited()) impl_->node_state->poller.step_away();
}

}  // namespace oxcart::rpc
