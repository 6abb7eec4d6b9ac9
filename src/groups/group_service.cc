#include "groups/group_service.h"

#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <exception>
#include <stdexcept>
#include <utility>

#include "oxcart/rpc/names.h"

namespace oxcart {
namespace {

constexpr std::size_t kLongestGroupName = 200;
// How long leaving waits for a reducer that may be stuck in its backend.
constexpr Duration kReducerEndsWithin = std::chrono::milliseconds(200);

rpc::Error was_left(const std::string& service) {
  return {rpc::ErrorKind::kOther, fmt::format("the {} was left", service)};
}

}  // namespace

std::shared_ptr<GroupService> GroupService::join(PeerContext peer_context, const std::string& name,
                                                 const GroupSetup& setup) {
  if (name.empty() || name.size() > kLongestGroupName) {
    throw std::invalid_argument(fmt::format("a group's name must have 1 to {} bytes, not {}",
                                            kLongestGroupName, name.size()));
  }
  rpc::check_function_name(name);
  rpc::check_peer_name(setup.broker);
  auto self = std::make_shared<GroupService>(std::move(peer_context), name, setup);
  const GroupContext& group = self->group_;
  group.peer.add_service(group.service, self, *group.executor, [self] { self->advance(); });
  group.executor->alarm_by(Clock::now());
  return self;
}

GroupService::GroupService(PeerContext peer_context, const std::string& name,
                           const GroupSetup& setup)
    : group_{std::move(peer_context), fmt::format("group '{}'", name), setup.broker,
             std::make_shared<SerialExecutor>("oxcart-group")},
      min_size_(setup.min_size),
      broker_client_(group_.peer, *group_.executor, setup.broker,
                     {name, {group_.peer.node->name(), random_id()}, setup.min_size},
                     {[this](const View& view) { on_broker_view(view); },
                      [this](auto error) { on_broker_error(std::move(error)); }}),
      driver_(group_, setup,
              {[this](const View& view, auto epoch) { on_view_entered(view, std::move(epoch)); },
               [this](const View& view, const rpc::Error& reason) { on_epoch_end(view, reason); },
               [this](const std::string& reason) { on_dismissal(reason); }}) {}

void GroupService::check_not_inherited() const {
  if (group_.peer.node->inherited()) group_.peer.node->check_open();
}

View GroupService::view() const {
  check_not_inherited();
  const Lock lock(mutex_);
  View view = view_;
  if (is_dismissed_) view.is_quorate = false;
  return view;
}

std::size_t GroupService::expected_size() const {
  return std::max({view().members.size(), min_size_, std::size_t{1}});
}

bool GroupService::has_epoch(std::size_t size) const {
  return epoch_ && !epoch_->is_over() && epoch_->size() >= size;
}

bool GroupService::has_lasting_error() const { return broker_error_ && broker_error_->is_lasting; }

std::shared_ptr<EpochHandle> GroupService::find_epoch(std::size_t size) {
  check_not_inherited();
  const Lock lock(mutex_);
  if (closed_) throw rpc::Error(*closed_);
  if (has_epoch(size)) return epoch_;
  if (is_dismissed_) {
    group_.executor->post([this] {
      group_.executor->assert_current();
      broker_client_.resume();
    });
  }
  if (has_lasting_error()) std::rethrow_exception(broker_error_->exception);
  return nullptr;
}

std::shared_ptr<EpochHandle> GroupService::await_epoch(std::size_t size, TimePoint until,
                                                       Interrupt interrupt) {
  for (bool was_dismissed = false;;) {
    if (auto epoch = find_epoch(size)) return epoch;
    Lock lock(mutex_);
    const auto has_news = [&]() OXCART_REQUIRES(mutex_) {
      return std::exchange(was_dismissed, is_dismissed_) != is_dismissed_ || has_epoch(size) ||
             closed_ || has_lasting_error();
    };
    if (!changed_.wait_until(lock, until, has_news, interrupt)) throw not_ready(size);
  }
}

void GroupService::await_coordinator(std::size_t size, TimePoint until, Interrupt interrupt) {
  while (true) {
    const std::shared_ptr<EpochHandle> epoch = await_epoch(size, until, interrupt);
    if (!epoch->ready().wait(until, interrupt)) {
      throw rpc::Error(rpc::ErrorKind::kTimeout,
                       fmt::format("the {} was not ready in time: '{}' has yet to answer",
                                   group_.service, epoch->view().members.front().name));
    }
    if (!epoch->is_over()) return;
  }
}

rpc::Error GroupService::not_ready(std::size_t size) const {
  const std::string why =
      broker_error_      ? "its broker cannot be reached"
      : view_.epoch == 0 ? "its broker has yet to answer"
      : !view_.is_quorate
          ? fmt::format("{} have joined, which is under min_size", view_.members.size())
      : !has_epoch(1) ? "its last epoch has ended, and the broker has yet to give the next"
                      : fmt::format("it has {} of {} members", view_.members.size(), size);
  return timeout_error(fmt::format("the {} was not ready in time: {}", group_.service, why),
                       broker_error_);
}

TreeFuture GroupService::reduce(const std::shared_ptr<Reduction>& reduction) {
  find_epoch(1);
  reduction->deadline = after(Clock::now(), group_.peer.options.timeout);
  const bool is_posted = group_.executor->post([this, reduction] {
    group_.executor->assert_current();
    waiting_.push_back(reduction);
    propose_waiting();
  });
  if (!is_posted) throw was_left(group_.service);
  return TreeFuture(reduction->promise);
}

std::uint64_t GroupService::take_key(const std::string& key) {
  check_not_inherited();
  const Lock lock(mutex_);
  const std::uint64_t owner = ++owners_[key];
  if (owner > 1 && epoch_) epoch_->end("a member has a new accumulator");
  return owner;
}

bool GroupService::owns_key(const std::string& key, std::uint64_t owner) const {
  const Lock lock(mutex_);
  return owners_.at(key) == owner;
}

void GroupService::on_request(std::string_view verb, std::unique_ptr<rpc::Request>& request) {
  auto message = wire::read_request<wire::GroupRequest>(verb, wire::payload_of(request->message()));
  group_.executor->post(
      [this, message = std::move(message), shared = std::shared_ptr(std::move(request))]() mutable {
        group_.executor->assert_current();
        driver_.on_request(shared, std::move(message));
      });
}

void GroupService::leave() {
  if (group_.peer.node->inherited()) return;
  stop(was_left(group_.service));
  group_.peer.service_router->remove(group_.service, *this);
}

void GroupService::stop(const rpc::Error& reason) {
  group_.executor->stop([this, reason] { shut_down(reason); });
  group_.executor->join();
  Lock lock(mutex_);
  const std::shared_ptr<EpochHandle> last = epoch_;
  lock.unlock();
  if (last) last->await_reducer(Clock::now() + kReducerEndsWithin);
}

// On the executor.

void GroupService::shut_down(const rpc::Error& reason) {
  group_.executor->assert_current();
  Lock lock(mutex_);
  closed_ = reason;
  view_.is_quorate = false;
  lock.unlock();
  changed_.notify_all();
  broker_client_.suspend();
  driver_.leave(fmt::format("'{}' has left", group_.peer.node->name()));
  for (const auto& reduction : std::exchange(waiting_, {})) reduction->promise->settle(reason);
}

void GroupService::advance() {
  group_.executor->assert_current();
  driver_.advance();
  propose_waiting();
  broker_client_.advance(Clock::now());
}

void GroupService::on_broker_view(const View& view) {
  group_.executor->assert_current();
  group_.peer.log(rpc::LogLevel::kInfo, "epoch {} of the {} has {} members: {}", view.epoch,
                  group_.service, view.members.size(), describe_change(this->view(), view));
  driver_.enter(view, broker_client_.status().member);
  propose_waiting();
}

void GroupService::on_broker_error(std::optional<BackgroundError> error) {
  const Lock lock(mutex_);
  broker_error_ = std::move(error);
  changed_.notify_all();
  group_.executor->alarm_by(Clock::now());
}

void GroupService::on_view_entered(const View& view, std::shared_ptr<EpochHandle> epoch) {
  const Lock lock(mutex_);
  view_ = view;
  is_dismissed_ = false;
  std::swap(epoch_, epoch);  // The old one is destroyed after the lock's release.
  changed_.notify_all();
}

void GroupService::on_epoch_end(const View& view, const rpc::Error& reason) {
  group_.executor->assert_current();
  if (view.id != broker_client_.status().view.id) return;  // The next view has ended it.
  if (const Lock lock(mutex_); closed_) return;
  group_.peer.log(rpc::LogLevel::kWarning, "{}", reason.what());
  broker_client_.ask_for_new_view();
}

void GroupService::on_dismissal(const std::string& reason) {
  group_.executor->assert_current();
  group_.peer.log(rpc::LogLevel::kError, "in the {}, {}. Its next call joins again", group_.service,
                  reason);
  broker_client_.suspend();
  const Lock lock(mutex_);
  is_dismissed_ = true;
  changed_.notify_all();
}

void GroupService::propose_waiting() {
  group_.executor->assert_current();
  if (!waiting_.empty()) broker_client_.resume();
  for (; !waiting_.empty(); waiting_.pop_front()) {
    const std::shared_ptr<Reduction>& reduction = waiting_.front();
    std::optional<rpc::Error> error;
    if (const Lock lock(mutex_); !has_epoch(1)) {
      if (!has_lasting_error() && Clock::now() < reduction->deadline) {
        return group_.executor->alarm_by(reduction->deadline);
      }
      error = has_lasting_error() ? broker_error_->error : not_ready(1);
    }
    if (error) {
      reduction->promise->settle(*error);
    } else {
      driver_.propose(reduction);
    }
  }
}

}  // namespace oxcart
