#include "groups/group_service.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>
#include <stdexcept>

#include "runtime/waiting.h"

namespace oxcart {
namespace {

constexpr std::size_t kLongestName = 200;
constexpr rpc::Duration kEndWithin = std::chrono::milliseconds(200);

std::string describe_change(const View& before, const View& after) {
  std::vector<std::string> changes;
  for (const Member& member : before.members) {
    if (!after.rank_of(member)) changes.push_back(fmt::format("'{}' is out", member.name));
  }
  for (const Member& member : after.members) {
    if (!before.rank_of(member)) changes.push_back(fmt::format("'{}' has joined", member.name));
  }
  return changes.empty() ? "a member asked for a new epoch"
                         : fmt::format("{}", fmt::join(changes, ", "));
}

}  // namespace

std::shared_ptr<GroupService> GroupService::join(PeerContext peer_context, std::string name,
                                                 GroupSetup options) {
  if (name.empty() || name.size() > kLongestName) {
    throw std::invalid_argument(
        fmt::format("a group's name must have 1 to {} bytes, not {}", kLongestName, name.size()));
  }
  rpc::check_function_name(name);
  rpc::check_peer_name(options.broker);
  auto self =
      std::make_shared<GroupService>(std::move(peer_context), std::move(name), std::move(options));
  self->peer_context_.settle(self->resident_, self, *self->strand_, [self] { self->advance(); });
  self->strand_->ring_by(rpc::Clock::now());
  return self;
}

GroupService::GroupService(PeerContext peer_context, std::string name, GroupSetup options)
    : peer_context_(std::move(peer_context)),
      resident_(fmt::format("group '{}'", name)),
      min_size_(options.min_size),
      options_(std::move(options)),
      broker_client_(
          peer_context_, *strand_, options_.broker,
          {std::move(name), {peer_context_.node->name(), random_id()}, options_.min_size},
          {[this](const View& view) { enter(view); },
           [this](std::optional<BackgroundError> trouble) {
             const std::scoped_lock lock(mutex_);
             trouble_ = std::move(trouble);
             changed_.notify_all();
             strand_->ring_by(rpc::Clock::now());
           }}),
      in_doubt_(peer_context_, *strand_, resident_) {}

void GroupService::check_not_inherited() const {
  if (peer_context_.node->inherited()) peer_context_.node->check_open();
}

View GroupService::view() const {
  check_not_inherited();
  const std::scoped_lock lock(mutex_);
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

std::shared_ptr<EpochHandle> GroupService::find_epoch(std::size_t size) {
  check_not_inherited();
  const std::scoped_lock lock(mutex_);
  if (closed_) throw rpc::Error(*closed_);
  if (has_epoch(size)) return epoch_;
  if (is_dismissed_) strand_->post([this] { broker_client_.resume(); });
  if (trouble_ && trouble_->is_lasting) std::rethrow_exception(trouble_->exception);
  return nullptr;
}

std::shared_ptr<EpochHandle> GroupService::await_epoch(std::size_t size, rpc::TimePoint until,
                                                       rpc::Interrupt interrupt) {
  for (bool was_dismissed = false;;) {
    if (auto epoch = find_epoch(size)) return epoch;
    std::unique_lock lock(mutex_);
    if (!wait_until(changed_, lock, until, interrupt, [&] {
          return std::exchange(was_dismissed, is_dismissed_) != is_dismissed_ || has_epoch(size) ||
                 closed_ || (trouble_ && trouble_->is_lasting);
        })) {
      throw lack_of_members(size);
    }
  }
}

void GroupService::await_seat(std::size_t size, rpc::TimePoint until, rpc::Interrupt interrupt) {
  while (true) {
    const std::shared_ptr<EpochHandle> epoch = await_epoch(size, until, interrupt);
    if (!epoch->seating().wait(until, interrupt)) {
      throw rpc::Error(rpc::ErrorKind::kTimeout,
                       fmt::format("the {} was not ready in time: '{}' has yet to answer",
                                   resident_, epoch->view().members.front().name));
    }
    if (!epoch->is_over()) return;
  }
}

rpc::Error GroupService::lack_of_members(std::size_t size) const {
  const std::string why =
      trouble_           ? "its broker cannot be reached"
      : view_.epoch == 0 ? "its broker has yet to answer"
      : !view_.is_quorate
          ? fmt::format("{} have joined, which is under min_size", view_.members.size())
      : !has_epoch(1) ? "its last epoch has ended, and the broker has yet to give the next"
                      : fmt::format("it has {} of {} members", view_.members.size(), size);
  return timeout_error(fmt::format("the {} was not ready in time: {}", resident_, why), trouble_);
}

TreeFuture GroupService::reduce(const std::shared_ptr<Reduction>& reduction) {
  find_epoch(1);
  reduction->deadline = rpc::after(rpc::Clock::now(), peer_context_.options.timeout);
  const bool is_posted = strand_->post([this, reduction] {
    waiting_.push_back(reduction);
    start_waiting();
  });
  if (!is_posted)
    throw rpc::Error(rpc::ErrorKind::kOther, fmt::format("the {} was left", resident_));
  return TreeFuture(reduction->promise);
}

std::uint64_t GroupService::take_key(const std::string& key) {
  check_not_inherited();
  const std::scoped_lock lock(mutex_);
  const std::uint64_t owner = ++owners_[key];
  if (owner > 1 && epoch_) epoch_->end("a member has a new accumulator");
  return owner;
}

bool GroupService::owns_key(const std::string& key, std::uint64_t owner) const {
  const std::scoped_lock lock(mutex_);
  return owners_.at(key) == owner;
}

void GroupService::leave() {
  if (peer_context_.node->inherited()) return;
  stop({rpc::ErrorKind::kOther, fmt::format("the {} was left", resident_)});
  peer_context_.service_router->remove(resident_, *this);
}

void GroupService::stop(const rpc::Error& reason) {
  strand_->stop([this, reason] { shut_down(reason); });
  std::unique_lock lock(mutex_);
  const std::shared_ptr<EpochHandle> last = epoch_;
  lock.unlock();
  if (last) last->await_reducer(rpc::Clock::now() + kEndWithin);
}

void GroupService::shut_down(const rpc::Error& reason) {
  {
    const std::scoped_lock lock(mutex_);
    closed_ = reason;
    view_.is_quorate = false;
    changed_.notify_all();
  }
  broker_client_.hang_up();
  if (epoch_) epoch_->end_now(fmt::format("'{}' has left", peer_context_.node->name()));
  in_doubt_.expire(rpc::kNever);
  for (const auto& reduction : std::exchange(waiting_, {})) reduction->promise->settle(reason);
  early_.clear();
  options_.make_backend = nullptr;
}

void GroupService::advance() {
  const rpc::TimePoint now = rpc::Clock::now();
  early_.remove_if([now](const Early& early) { return !early.request->wanted(now); });
  if (epoch_) epoch_->advance(now);
  in_doubt_.expire(now);
  start_waiting();
  broker_client_.advance(now);
}

void GroupService::enter(const View& view) {
  const std::string change = describe_change(view_, view);
  peer_context_.log(rpc::LogLevel::kInfo, "epoch {} of the {} has {} members: {}", view.epoch,
                    resident_, view.members.size(), change);
  if (epoch_) epoch_->end_now(change);
  std::shared_ptr<EpochHandle> next;
  if (view.is_quorate) {
    const auto ended = [this](const EpochHandle& epoch, EpochHandle::Remains remains) {
      on_end(epoch, std::move(remains));
    };
    next = std::make_shared<EpochHandle>(
        EpochHandle::Setting{peer_context_, strand_, resident_, options_, last_worked_, ended,
                             [this] { on_dismissal(); }},
        view, view.rank_of(broker_client_.claim().member).value());
  }
  {
    const std::scoped_lock lock(mutex_);
    view_ = view;
    is_dismissed_ = false;
    std::swap(epoch_, next);
    changed_.notify_all();
  }
  if (epoch_) epoch_->begin();
  in_doubt_.on_view(view);
  for (const auto& [verb, request] : std::exchange(early_, {})) route(verb, request);
  start_waiting();
}

void GroupService::on_end(const EpochHandle& epoch, EpochHandle::Remains remains) {
  if (!closed_ && epoch.view().id == broker_client_.claim().view.id) {
    peer_context_.log(rpc::LogLevel::kWarning, "{}", remains.error.what());
    broker_client_.complain();
  }
  if (remains.tickets_held > 0) last_worked_ = epoch.view();
  in_doubt_.add(epoch.view(), std::move(remains));
}

void GroupService::on_dismissal() {
  const std::string reason =
      fmt::format("the others go on without '{}', which has missed two reductions in a row",
                  peer_context_.node->name());
  peer_context_.log(rpc::LogLevel::kError, "in the {}, {}. Its next call joins again", resident_,
                    reason);
  broker_client_.suspend();
  {
    const std::scoped_lock lock(mutex_);
    is_dismissed_ = true;
  }
  epoch_->end_now(reason);
  changed_.notify_all();
}

void GroupService::start_waiting() {
  if (!waiting_.empty()) broker_client_.resume();
  for (; !waiting_.empty(); waiting_.pop_front()) {
    const std::shared_ptr<Reduction>& reduction = waiting_.front();
    if (epoch_ && !epoch_->is_over()) {
      epoch_->propose(reduction);
    } else if (trouble_ && trouble_->is_lasting) {
      reduction->promise->settle(trouble_->error);
    } else if (rpc::Clock::now() >= reduction->deadline) {
      reduction->promise->settle(lack_of_members(1));
    } else {
      return strand_->ring_by(reduction->deadline);
    }
  }
}

void GroupService::on_request(std::string_view verb, std::unique_ptr<rpc::Request> request) {
  strand_->post([this, verb = std::string(verb), request = std::shared_ptr(std::move(request))] {
    route(verb, request);
  });
}

void GroupService::route(const std::string& verb, const std::shared_ptr<rpc::Request>& request) {
  try {
    ByteReader in(request->message().body);
    const std::uint64_t number = in.take_count();
    const auto id = in.take<std::uint64_t>();
    const bool is_present = epoch_ && id == epoch_->view().id;
    if (number > view_.epoch) {
      early_.push_back({verb, request});
    } else if (verb == "recall") {
      if (is_present) epoch_->end_now(fmt::format("'{}' has moved on", request->caller()));
      std::string body;
      put_count(body, in_doubt_.tickets_held(id));
      request->reply(note(body));
    } else if (is_present && !epoch_->is_over()) {
      request->message().body = in.take_bytes(in.left());
      epoch_->on_request(verb, request);
    } else {
      request->fail({rpc::ErrorKind::kGroupChanged,
                     fmt::format("'{}' has moved on", peer_context_.node->name())});
    }
  } catch (const std::exception&) {
    request->fail(BackgroundError::current().error);
  }
}

}  // namespace oxcart
