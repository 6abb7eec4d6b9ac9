#include "oxcart/peer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdlib>
#include <limits>
#include <stdexcept>
#include <utility>

#include "calls/open_session.h"
#include "codec/decoder.h"
#include "codec/encoder.h"
#include "gifts/allocation.h"
#include "inspect/inspector.h"
#include "oxcart/base/serial_executor.h"
#include "replay/replay_methods.h"
#include "runtime/dispatcher.h"
#include "runtime/error_log.h"
#include "runtime/promise.h"
#include "runtime/service_router.h"
#include "serving/collect.h"
#include "serving/device_stage.h"
#include "serving/function_table.h"
#include "serving/make_function.h"
#include "topics/publisher.h"
#include "topics/subscriber.h"
#include "typed/typed_definition.h"

namespace oxcart {
namespace {

constexpr std::size_t kMaxWorkers = 1024;
// How long `close` waits for handlers that are about to return.
constexpr rpc::Duration kJoinWithin = std::chrono::milliseconds(100);

// A token of nothing but white space is kept as one that is too short, rather than as none.
std::string trimmed_token(const std::optional<std::string>& given) {
  constexpr std::string_view kSpace = " \t\n\r\f\v";
  const char* variable = std::getenv("OXCART_TOKEN");
  const std::string token = given.value_or(variable != nullptr ? variable : "");
  const std::size_t first = token.find_first_not_of(kSpace);
  if (first == std::string::npos) return token.substr(0, 1);
  return token.substr(first, token.find_last_not_of(kSpace) + 1 - first);
}

PeerOptions checked(PeerOptions options) {
  if (options.max_depth < 1 || options.max_depth > kMaxDepth) {
    throw std::invalid_argument(
        fmt::format("max_depth must be 1 to {}, not {}", kMaxDepth, options.max_depth));
  }
  if (options.max_leaves < 1) throw std::invalid_argument("max_leaves must be positive");
  options.token = trimmed_token(options.token);
  return options;
}

rpc::NodeOptions node_options(const PeerOptions& options) {
  return {.name = options.name,
          .shared_memory = options.shared_memory,
          .token = options.token.value(),
          .insecure = options.insecure,
          .spin = options.spin,
          .limits = options.limits,
          .log = options.log,
          .lists_functions = true,
          .readers = 0};
}

// A function that waits for ever for its batches to fill must be able to get that many calls.
std::uint32_t min_calls(const std::optional<Batching>& batch) {
  if (!batch || batch->max_wait != Duration::max()) return 1;
  return std::min<std::int64_t>(batch->max_size, std::numeric_limits<std::uint32_t>::max());
}

// A call that the node would refuse at once must not cost its gifts.
rpc::Payload encode_call(Encoder& encoder, const rpc::Node& node, std::string_view to,
                         std::string_view function, const Tree& arguments) {
  return encoder.encode(arguments, to, [&] {
    node.check_open();
    rpc::check_function_name(function);
  });
}

}  // namespace

Peer::Peer(PeerOptions options)
    : options_(checked(std::move(options))),
      rules_{options_.max_depth, options_.max_leaves, options_.allow_pickle},
      functions_(std::make_shared<FunctionTable>()),
      publisher_(std::make_shared<Publisher>(!options_.token.value().empty())),
      service_router_(std::make_shared<ServiceRouter>(functions_)),
      node_(std::make_shared<rpc::Node>(node_options(options_), service_router_)),
      dispatcher_(std::make_shared<Dispatcher>(options_.executor, options_.log)),
      error_log_(std::make_shared<ErrorLog>(node_->name(), options_.log)),
      drainer_(std::make_unique<SerialExecutor>("oxcart-drain")) {
  service_router_->add(std::string(Publisher::kName), publisher_);
  service_router_->add(std::string(Inspector::kName),
                       std::make_shared<Inspector>(*node_, options_.limits, functions_->recorder(),
                                                   [this] { return stats(); }));
}

Peer::~Peer() {
  if (node_->inherited()) return;
  if (is_own_thread()) close();  // A drain may be waiting for this thread.
  drainer_->stop();
  drainer_->join();
  close();
  if (!waits_for_handlers_) return;
  // In a task of the host's executor, one of the workers is waiting for this very thread.
  if (!dispatcher_->is_in_executor_task()) {
    Lock lock(mutex_);
    const auto pools = std::move(pools_);
    lock.unlock();
    for (const auto& known : pools) {
      if (const auto pool = known.lock()) pool->join(rpc::kNever);
    }
  }
  dispatcher_->join();
  dispatcher_->coroutines().cancel_all();
}

const std::string& Peer::name() const { return node_->name(); }

std::string Peer::listen(std::string_view address, std::string_view advertise) {
  return node_->listen(address, advertise);
}

void Peer::connect(std::string_view address) { node_->connect(address); }

void Peer::serve(std::string name, detail::TypedHandler handler, DefineOptions options) {
  const PoolOptions pool{.workers = options.workers, .max_queued = options.max_queued};
  serve({make_definition(std::move(name), std::move(handler), std::move(options), dispatcher_)},
        pool);
}

void Peer::serve(std::string name, Steps<detail::TypedHandler, detail::TypedHandler> steps,
                 DefineOptions options) {
  const PoolOptions pool{.workers = options.workers, .max_queued = options.max_queued};
  Definition definition =
      make_definition(std::move(name), std::move(steps.start), std::move(options), dispatcher_);
  add_step(definition, std::move(steps.step), std::move(steps.on_close), dispatcher_);
  serve({std::move(definition)}, pool);
}

std::function<void(rpc::Interrupt)> Peer::serve(std::vector<Definition> definitions,
                                                const PoolOptions& options) {
  node_->check_open();
  const std::size_t workers = options.workers;
  if (workers < 1 || workers > kMaxWorkers) {
    throw std::invalid_argument(
        fmt::format("workers must be 1 to {}, not {}", kMaxWorkers, workers));
  }
  const auto pool = std::make_shared<WorkerPool>(node_, options);
  const FunctionHost host{options_, pool, functions_->recorder(), error_log_};
  std::vector<std::shared_ptr<Function>> functions;
  std::vector<rpc::ListedFunction> listed;
  for (Definition& definition : definitions) {
    rpc::check_function_name(definition.name);
    if (rpc::is_reserved(definition.name)) {
      throw std::invalid_argument(
          fmt::format("function names that start with '{}' are reserved", rpc::kReservedPrefix));
    }
    open_devices(definition.options, workers);
    if (!definition.handler) {
      throw std::invalid_argument(fmt::format("'{}' has no handler", definition.name));
    }
    listed.push_back({definition.name, min_calls(definition.options.batch),
                      static_cast<std::uint32_t>(workers)});
    functions.push_back(make_function(std::move(definition), host));
  }
  Lock lock(mutex_);
  std::erase_if(pools_, [](const auto& known) { return known.expired(); });
  pools_.push_back(pool);
  lock.unlock();
  functions_->add(functions, pool);
  if (options.wait_for_each_other) {
    for (const rpc::ListedFunction& function : listed) node_->add_functions({&function, 1});
  } else {
    node_->add_functions(listed);
  }
  if (!options.borrows_thread) return nullptr;
  return [pool](rpc::Interrupt interrupt) { pool->work_here(interrupt); };
}

void Peer::undefine(std::string_view name) {
  node_->check_open();
  functions_->remove(name);
  node_->remove_function(name);
}

void Peer::collect(std::string name, std::shared_ptr<Batcher> batcher, JoinMode mode) {
  serve({{std::move(name), make_collector(std::move(batcher), mode), {}}}, {});
}

void Peer::expose(const Replay& replay, const std::string& prefix) {
  replay.table_->identify();
  serve(replay_methods(replay.table_, prefix, *node_), {.wait_for_each_other = true});
}

Tree Peer::call_tree(std::string_view to, std::string_view function, const Tree& arguments,
                     const CallOptions& options, rpc::Interrupt interrupt) {
  if (const auto local = local_function(to, function)) local->check_can_wait();
  Encoder encoder(options_.limits.max_message_bytes);
  return decode(node_->call(to, function, encode_call(encoder, *node_, to, function, arguments),
                            options.timeout.value_or(options_.timeout), interrupt, options.priority,
                            options.retries),
                rules_);
}

TreeFuture Peer::submit_tree(std::string_view to, std::string_view function, const Tree& arguments,
                             const CallOptions& options, rpc::Interrupt interrupt) {
  Encoder encoder(options_.limits.max_message_bytes);
  return {node_->submit(to, function, encode_call(encoder, *node_, to, function, arguments),
                        options.timeout.value_or(options_.timeout), interrupt, options.priority,
                        options.retries),
          rules_, wait_check(to, function), function, error_log_};
}

std::map<std::string, TreeFuture> Peer::submit_to_all(std::string_view to,
                                                      std::string_view function,
                                                      const Tree& arguments,
                                                      const CallOptions& options,
                                                      rpc::Interrupt interrupt) {
  const Duration timeout = options.timeout.value_or(options_.timeout);
  const std::vector<std::string> names =
      to == name() ? std::vector{name()} : node_->members(to, 1, timeout, interrupt);
  Encoder encoder(options_.limits.max_message_bytes);
  const rpc::Payload payload = encode_call(encoder, *node_, to, function, arguments);
  std::map<std::string, TreeFuture> futures;
  for (const std::string& member : names) {
    try {
      futures.try_emplace(member,
                          node_->submit(member, function, payload, timeout, interrupt,
                                        options.priority, options.retries),
                          rules_, wait_check(member, function), function, error_log_);
    } catch (const rpc::Error& error) {  // The other calls have begun, and must not be lost.
      const auto failed = std::make_shared<Promise>();
      failed->settle(error);
      futures.try_emplace(member, failed);
    }
  }
  return futures;
}

TreeStream Peer::stream_tree(std::string_view to, std::string_view function, const Tree& arguments,
                             const CallOptions& options, rpc::Interrupt interrupt) {
  Encoder encoder(options_.limits.max_message_bytes);
  return {node_->stream(to, function, encode_call(encoder, *node_, to, function, arguments),
                        options.timeout.value_or(options_.timeout), interrupt, options.priority,
                        options.retries),
          rules_, wait_check(to, function)};
}

Session Peer::open_session(std::string_view to, std::string_view function, std::int64_t rows,
                           const CallOptions& options, rpc::Interrupt interrupt) {
  return {
      OpenSession::open(*node_, to,
                        {std::string(function), rows, options.timeout.value_or(options_.timeout),
                         options.priority, options.retries, options_.limits.max_message_bytes,
                         rules_, wait_check(to, function), error_log_},
                        interrupt),
      dispatcher_};
}

std::function<void()> Peer::wait_check(std::string_view to, std::string_view function) const {
  std::shared_ptr<const Function> local = local_function(to, function);
  if (!local) return nullptr;
  return [weak = std::weak_ptr(local)] {
    if (const auto defined = weak.lock()) defined->check_can_wait();
  };
}

bool Peer::may_wait_here() {
  return WorkerPool::current() == nullptr && !Dispatcher::is_in_callback();
}

Array Peer::allocate_array(std::string_view to, ShapeView shape, ElementType type, bool waits,
                           rpc::Interrupt interrupt) {
  rpc::check_peer_name(to);
  const std::optional<DType> dtype = DType::of_code(static_cast<std::uint8_t>(type));
  if (!dtype) throw std::invalid_argument("a quantized or unknown dtype cannot be allocated");
  const std::size_t size = checked_nbytes(shape, dtype->itemsize);
  if (size > options_.limits.max_message_bytes) {
    throw EncodeError(fmt::format("a tensor of {} bytes is past max_message_bytes, which is {}",
                                  size, options_.limits.max_message_bytes));
  }
  // A call finds the peer and waits for its link, with all the errors that those can have.
  if (waits && !node_->link(to).value_or(rpc::LinkStats{}).is_up) {
    node_->call(to, "oxcart/ping/inspector", {}, options_.timeout, interrupt);
  }
  Buffer buffer = Allocation::buffer_for(node_->allocate(to, size), std::string(to));
  return Array::in(ArrayKind::kTensor, *dtype, shape, std::move(buffer));
}

std::shared_ptr<const Function> Peer::local_function(std::string_view to,
                                                     std::string_view function) const {
  return to == name() && !node_->inherited() ? functions_->find(function) : nullptr;
}

std::int64_t Peer::publish_tree(std::string_view topic, const Tree& tree,
                                std::optional<std::int64_t> version) {
  node_->check_open();
  check_topic(topic);
  Encoder encoder(options_.limits.max_message_bytes);
  return publisher_->publish(name(), topic, Snapshot::of(encoder.encode(tree)), version);
}

Subscription Peer::subscribe(std::string publisher, std::string topic) const {
  return Subscription(Subscriber::start(PeerContext::of(*this), std::move(publisher),
                                        std::move(topic), publisher_->meter()));
}

std::vector<std::string> Peer::members(std::string_view glob, std::size_t at_least,
                                       std::optional<Duration> timeout) const {
  return node_->members(glob, at_least, timeout.value_or(options_.timeout));
}

PeerStats Peer::stats() const { return {node_->stats(), functions_->stats(), publisher_->stats()}; }

void Peer::close(Duration drain) {
  if (drain <= Duration::zero() || node_->inherited() || !is_own_thread()) {
    return end(drain, nullptr);
  }
  node_->drain(rpc::Clock::now());  // New calls are refused before this returns.
  drainer_->stop([this, drain] { end(drain, nullptr); });  // Only the first counts.
}

bool Peer::is_own_thread() const {
  if (dispatcher_->is_in_own_callback() || Coroutines::current() == &dispatcher_->coroutines()) {
    return true;
  }
  const WorkerPool* const current = WorkerPool::current();
  return current != nullptr && current->works_for(*node_);
}

void Peer::end(Duration drain, rpc::Interrupt interrupt) {
  if (node_->inherited()) return;
  const std::string closed = fmt::format("the peer '{}' is closed", name());
  const rpc::Error refusal(rpc::ErrorKind::kOther, closed);
  publisher_->wait_for_subscribers();
  service_router_->stop(refusal);  // First, since their calls never end by themselves.
  std::exception_ptr interrupted;
  if (drain > rpc::Duration::zero()) {
    functions_->drain();
    try {
      node_->drain(rpc::after(rpc::Clock::now(), drain), interrupt);
    } catch (...) {
      interrupted = std::current_exception();  // It ends the drain, not the closing.
    }
  }
  error_log_->stop_logging_late();
  const auto pools = functions_->stop({rpc::ErrorKind::kPeerLost, closed});
  node_->close(refusal);
  dispatcher_->stop();
  const rpc::TimePoint until = rpc::Clock::now() + kJoinWithin;
  for (const auto& pool : pools) pool->join(until);
  if (interrupted) std::rethrow_exception(interrupted);
}

}  // namespace oxcart
