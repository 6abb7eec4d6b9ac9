#include "groups/epoch_handle.h"

#include <fmt/format.h>

#include <stdexcept>

#include "codec/decoder.h"
#include "codec/encoder.h"
#include "runtime/background_error.h"

namespace oxcart {
namespace {

// The label of a letter that holds `EpochHandle::fail`'s error. The sender's rank follows.
constexpr std::string_view kFailureLabel = "failure/";

std::string head_of(const rpc::Error& error) {
  std::string head(1, '\1');
  put(head, error.kind());
  for (const std::string& text : {error.type_name(), {error.what()}, error.traceback()}) {
    put_string(head, text);
  }
  return head;
}

Tree count_in(const rpc::Message& reply) {
  return {{}, {static_cast<std::int64_t>(ByteReader(reply.body).take_count())}};
}

}  // namespace

EpochHandle::EpochHandle(Setting setting, View view, std::size_t rank)
    : setting_(std::move(setting)), view_(std::move(view)), rank_(rank) {}

std::string EpochHandle::host() const {
  const auto towards = [this](const std::string& name) {
    return peer_context().node->link(name).value_or(rpc::LinkStats{}).own_host;
  };
  std::string host = towards(setting_.options.broker);
  for (std::size_t rank = 0; rank < size() && host.empty(); ++rank) {
    host = towards(view_.members[rank].name);
  }
  return host.empty() ? "127.0.0.1" : host;
}

void EpochHandle::end(std::string reason) {
  is_over_ = true;
  setting_.strand->post(
      [self = shared_from_this(), reason = std::move(reason)] { self->end_now(reason); });
}

bool EpochHandle::defaults_to_gloo() const {
  return !is_extended() ||
         (features_.load() & (kInsecureGroup | kGroupOnOneHost)) == kInsecureGroup;
}

GroupFeatures EpochHandle::own_features() const {
  return kExtendedGroup | (peer_context().options.insecure ? kInsecureGroup : 0);
}

GroupFeatures EpochHandle::features_of(rpc::Request& watch) const {
  ByteReader in(watch.message().body);
  if (in.left() == 0) return 0;
  const GroupFeatures features = in.take_count();
  const rpc::LinkStats link = peer_context().node->link(watch.caller()).value_or(rpc::LinkStats{});
  const bool is_local =
      link.transport != "tcp" || link.own_host.empty() || link.own_host == in.take_string();
  return features | (is_local ? kGroupOnOneHost : 0);
}

void EpochHandle::fail(rpc::Error error) {
  on_strand(nullptr, [this, error = std::move(error)] { fail_now(error); });
}

void EpochHandle::fail_now(const rpc::Error& error) {
  if (ended_ || error.kind() == rpc::ErrorKind::kGroupChanged) return end_now(error.what());
  if (std::exchange(has_failed_, true)) return;
  const std::string text =
      fmt::format("a reduction failed on '{}': {}", peer_context().node->name(), error.what());
  const rpc::Error failure = error.kind() == rpc::ErrorKind::kRemote
                                 ? rpc::Error::remote(error.type_name(), text, error.traceback())
                                 : rpc::Error(error.kind(), text);
  const auto announce = [this, failure] {
    if (ended_) return;
    failure_ = failure;
    post_to(others(), fmt::format("{}{}", kFailureLabel, rank_), head_of(failure), {},
            [this, failure] { end_now(failure.what()); });
  };
  post_to(others(), fmt::format("probe/{}", rank_), head_of(failure), {}, announce);
}

void EpochHandle::end_over(const rpc::Error& error, const std::string& reason) {
  using enum rpc::ErrorKind;
  const rpc::ErrorKind kind = error.kind();
  if (kind == kEncode && !has_failed_) return fail_now(error);
  if (kind == kTimeout || kind == kAuth || kind == kEncode) failure_.emplace(kind, reason);
  end_now(reason);
}

void EpochHandle::begin() {
  track(seating_);
  try {
    reducer_.start(shared_from_this(), std::exchange(setting_.options.make_backend, nullptr));
    if (rank_ == 0) return take_chair();
    take_seat();
  } catch (const std::exception& error) {
    end_now(error.what());
  }
}

void EpochHandle::take_chair() {
  std::vector<std::string> names;
  std::vector<bool> newcomers;
  for (const Member& member : view_.members) {
    names.push_back(member.name);
    newcomers.push_back(!setting_.last_worked.rank_of(member));
  }
  coordinator_.emplace(std::move(names), std::move(newcomers), peer_context().rules,
                       own_features() | kGroupOnOneHost);
  seating_->settle(Tree{});
}

void EpochHandle::take_seat() {
  std::string body;
  put_count(body, own_features());
  put_string(body, host());
  call_coordinator("watch", note(body), rpc::Duration::max(),
                   [](const rpc::Future& call) { call.reply(); });
  call_coordinator("greet", {}, rpc::Duration::max(), [this](const rpc::Future& call) {
    call.reply();
    seating_->settle(Tree{});
  });
}

void EpochHandle::end_now(const std::string& reason) {
  if (ended_) return;
  is_over_ = true;
  ended_.emplace(
      rpc::ErrorKind::kGroupChanged,
      fmt::format("epoch {} of the {} has ended: {}", view_.epoch, setting_.resident, reason));
  if (coordinator_) coordinator_->adjourn({rpc::ErrorKind::kGroupChanged, reason});
  coordinator_.reset();
  for (const rpc::Future& call : calls_) call.cancel();
  // First, so that whoever learns of the end finds the group without this epoch.
  std::exchange(setting_.on_end, nullptr)(*this, {*ended_, tickets_held_, held_});
  const rpc::Error error = failure_.value_or(*ended_);
  inbox_.close(error);
  for (const auto& promise : std::exchange(pending_, {})) promise->settle(error);
  ticketed_.clear();
  reducer_.stop();
}

void EpochHandle::advance(rpc::TimePoint now) {
  if (!coordinator_) return;
  if (const auto name = coordinator_->deserter(now)) {
    return end_now(fmt::format("'{}' has left it, or was lost", *name));
  }
  setting_.strand->ring_by(coordinator_->expire(now));
  for (const std::size_t rank : coordinator_->take_absentees()) dismiss(rank);
}

// The member gives up its place at the broker itself, which ends the epoch.
void EpochHandle::dismiss(std::size_t rank) {
  const std::string& name = view_.members[rank].name;
  peer_context().log(rpc::LogLevel::kWarning,
                     "the {} goes on without '{}', which has missed two reductions in a row",
                     setting_.resident, name);
  peer_context().node->submit(name, ServiceRouter::function("dismiss", setting_.resident),
                              note(header()), peer_context().options.timeout);
}

void EpochHandle::on_request(std::string_view verb, const std::shared_ptr<rpc::Request>& request) {
  ByteReader in(request->message().body);
  const std::uint64_t rank = in.take_count();
  request->message().body = in.take_bytes(in.left());
  if (rank >= size() || view_.members[rank].name != request->caller()) {
    throw_malformed("a call's rank is not its caller's");
  }
  const rpc::TimePoint now = rpc::Clock::now();
  if (verb == "post") return on_letter(*request);
  if (rank == 0 && verb == "dismiss") {
    request->reply({});
    return setting_.on_dismissal();
  }
  if (coordinator_ && verb == "greet") return request->reply({});
  if (coordinator_ && verb == "hold") return coordinator_->on_hold(rank, request);
  if (coordinator_ && verb == "count") return coordinator_->on_count(rank, request);
  if (coordinator_ && verb == "share") return coordinator_->on_share(rank, request);
  if (coordinator_ && verb == "watch") {
    coordinator_->on_watch(rank, request, features_of(*request), now);
  } else if (coordinator_ && verb == "propose") {
    coordinator_->on_propose(rank, request, now);
  } else {
    throw rpc::Error(rpc::ErrorKind::kNoSuchFunction, fmt::format("this member cannot {}", verb));
  }
  advance(now);
}

// Reductions.

TreeFuture EpochHandle::reduce(const std::shared_ptr<Reduction>& reduction) {
  on_strand(reduction->promise, [this, reduction] { propose(reduction); });
  return TreeFuture(reduction->promise);
}

void EpochHandle::propose(const std::shared_ptr<Reduction>& reduction) {
  if (!track(reduction->promise)) return;
  const rpc::TimePoint now = rpc::Clock::now();
  std::string body;
  put_proposal(body, {reduction->key, reduction->op, setting_.options.backend_name,
                      reduction->deadline - now});
  Encoder encoder(0);
  const rpc::Payload outline = encoder.encode(reduction->outline);
  // It is for the coordinator to say that time is up, so that all agree. This is for a silent
  // chair.
  const rpc::Duration timeout =
      rpc::after(reduction->deadline, peer_context().options.limits.dead_after) - now;
  call_coordinator(
      "propose", {outline.schema, body.append(outline.body), {}}, timeout,
      [this, reduction](const rpc::Future& call) { on_verdict(reduction, call.reply()); });
}

void EpochHandle::on_verdict(const std::shared_ptr<Reduction>& reduction, rpc::Message& verdict) {
  if (ended_) return;
  ByteReader in(verdict.body);
  if (verdict.body.starts_with(kFeaturesFollow)) {
    in.take<char>();
    features_ = in.take_count();
  }
  if (const auto kind = in.take<Verdict>(); kind != Verdict::kOther) {
    pending_.erase(reduction->promise);
    return reduction->promise->settle(rpc::Error(kind, std::string(in.take_string())));
  }
  const std::uint64_t ticket = in.take_count();
  verdict.body = in.take_bytes(in.left());
  Tree merged = decode(verdict, peer_context().rules);
  if (!merged.structure.matches(reduction->outline.structure)) {
    throw_malformed("the chair's outline is not this member's");
  }
  reduction->outline = std::move(merged);
  ticketed_.emplace(ticket, reduction->promise);
  reducer_.add(ticket, reduction);
}

void EpochHandle::hold(std::uint64_t ticket, Promise::Outcome outcome) {
  on_strand(nullptr, [this, ticket, outcome = std::move(outcome)] {
    if (ended_) return;
    const std::shared_ptr<Promise> promise = ticketed_.extract(ticket).mapped();
    pending_.erase(promise);
    held_.emplace(ticket, Held{promise, outcome});
    tickets_held_ = ticket + 1;
    std::string body;
    put_count(body, ticket);
    call_coordinator("hold", note(body), rpc::Duration::max(),
                     [this, ticket](const rpc::Future& call) {
                       call.reply();
                       Held held = std::move(held_.extract(ticket).mapped());
                       held.promise->settle(std::move(held.outcome));
                     });
  });
}

TreeFuture EpochHandle::count(std::string_view key, std::uint64_t round,
                              const std::map<std::size_t, std::int64_t>& samples) {
  std::string body;
  put_string(body, key);
  put_count(body, round);
  for (const auto& [rank, count] : samples) {
    put_count(body, rank);
    put_count(body, count);
  }
  return ask_coordinator("count", std::move(body));
}

TreeFuture EpochHandle::report_share(std::string_view key, const ShareReport& report) {
  std::string body;
  put_string(body, key);
  put_share_report(body, report);
  return ask_coordinator("share", std::move(body));
}

// A chair of the first release does not know "share". Its answer counts as 0.
TreeFuture EpochHandle::ask_coordinator(std::string verb, std::string body) {
  const auto promise = std::make_shared<Promise>();
  on_strand(promise, [this, promise, verb = std::move(verb), body = std::move(body)] {
    if (!track(promise)) return;
    call_coordinator(
        verb, note(body), peer_context().options.timeout, [this, promise](const rpc::Future& call) {
          const bool is_unknown =
              call.error() != nullptr && call.error()->kind() == rpc::ErrorKind::kNoSuchFunction;
          promise->settle(is_unknown ? Tree{{}, {std::int64_t{0}}} : count_in(call.reply()));
          pending_.erase(promise);
        });
  });
  return TreeFuture(promise);
}

// Letters.

void EpochHandle::send(std::span<const std::size_t> ranks, std::string_view label,
                       const Tree& tree) {
  // Several ranks share one copy, which their links then need not make.
  const auto kept = std::make_shared<std::pair<Tree, Encoder>>(
      ranks.size() > 1 ? capture(tree) : tree,
      Encoder(peer_context().options.limits.max_message_bytes));
  rpc::Payload payload = kept->second.encode(kept->first);
  if (ranks.size() > 1) payload.keeper = kept;
  post_to(ranks, label, std::string(1, '\0'), payload);
}

std::optional<Promise::Outcome> EpochHandle::send_outcome(std::span<const std::size_t> ranks,
                                                          std::string_view label,
                                                          const Promise::Outcome& outcome) {
  if (const auto* error = std::get_if<rpc::Error>(&outcome)) {
    post_to(ranks, label, head_of(*error), {});
    return std::nullopt;
  }
  try {
    send(ranks, label, std::get<Tree>(outcome));
    return std::nullopt;
  } catch (const EncodeError&) {
    Promise::Outcome failure = BackgroundError::current().error;
    send_outcome(ranks, label, failure);
    return failure;
  }
}

void EpochHandle::post_to(std::span<const std::size_t> ranks, std::string_view label,
                          std::string_view head, rpc::Payload payload,
                          const std::function<void()>& then) {
  if (then && ranks.empty()) return then();
  const auto unanswered = std::make_shared<std::size_t>(ranks.size());
  std::string body = header();
  put_string(body, label);
  payload.body = body.append(head).append(payload.body);
  const std::string function = ServiceRouter::function("post", setting_.resident);
  for (const std::size_t rank : ranks) {
    const std::string& name = view_.members.at(rank).name;
    setting_.strand->when_done(
        peer_context().node->submit(name, function, payload, peer_context().options.timeout),
        [self = shared_from_this(), name, unanswered, then](const rpc::Future& call) {
          if (const rpc::Error* error = call.error()) {
            self->end_over(*error, fmt::format("sending to '{}' failed: {}", name, error->what()));
          } else if (--*unanswered == 0 && then) {
            then();
          }
        });
  }
}

void EpochHandle::on_letter(rpc::Request& request) {
  rpc::Message& message = request.message();
  ByteReader in(message.body);
  const std::string_view label = in.take_string();
  const std::shared_ptr<Promise> promise = inbox_.meet(label);
  try {
    if (in.take<std::uint8_t>() == 0) {
      message.body = in.take_bytes(in.left());
      promise->settle(decode(message, peer_context().rules));
    } else {
      const auto kind = in.take<rpc::ErrorKind>();
      const std::string type_name(in.take_string());
      const std::string text(in.take_string());
      promise->settle(kind == rpc::ErrorKind::kRemote
                          ? rpc::Error::remote(type_name, text, std::string(in.take_string()))
                          : rpc::Error(kind, text));
      if (label.starts_with(kFailureLabel)) failure_ = std::get<rpc::Error>(promise->outcome());
    }
  } catch (const EncodeError&) {
    promise->settle(BackgroundError::current().error);
  }
  request.reply({});
}

TreeFuture EpochHandle::receive(std::string_view label) { return TreeFuture(inbox_.meet(label)); }

Promise::Outcome EpochHandle::await(std::string_view label) {
  const std::shared_ptr<Promise> promise = inbox_.meet(label);
  promise->wait(rpc::kNever, nullptr);
  const auto* error = std::get_if<rpc::Error>(&promise->outcome());
  if (error != nullptr && is_over()) throw rpc::Error(*error);
  return promise->outcome();
}

// Helpers.

std::string EpochHandle::header() const {
  std::string out;
  put_count(out, view_.epoch);
  put(out, view_.id);
  put_count(out, rank_);
  return out;
}

void EpochHandle::call_coordinator(std::string_view verb, const rpc::Payload& payload,
                                   rpc::Duration timeout,
                                   std::function<void(const rpc::Future&)> then) {
  const std::string body = header().append(payload.body);
  const std::string& coordinator = view_.members.front().name;
  const auto call = calls_.insert(
      calls_.end(),
      peer_context().node->submit(coordinator, ServiceRouter::function(verb, setting_.resident),
                                  {payload.schema, body, {}}, timeout));
  setting_.strand->when_done(
      *call, [self = shared_from_this(), call, then = std::move(then)](const rpc::Future& ended) {
        self->calls_.erase(call);
        try {
          then(ended);
        } catch (const std::exception& error) {
          self->end_over(BackgroundError::current().error, error.what());
        }
      });
}

bool EpochHandle::track(const std::shared_ptr<Promise>& promise) {
  if (ended_) {
    promise->settle(*ended_);
  } else {
    pending_.insert(promise);
  }
  return !ended_;
}

void EpochHandle::on_strand(const std::shared_ptr<Promise>& promise, std::function<void()> task) {
  const bool is_posted = setting_.strand->post([self = shared_from_this(), task = std::move(task)] {
    try {
      task();
    } catch (const std::exception& error) {
      self->end_over(BackgroundError::current().error, error.what());
    }
  });
  if (!is_posted && promise) {
    promise->settle(rpc::Error(rpc::ErrorKind::kGroupChanged, "this member has left the group"));
  }
}

}  // namespace oxcart
