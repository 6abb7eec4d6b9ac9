#include "reduce/epoch.h"

#include <fmt/format.h>

#include <stdexcept>

#include "codec/decoder.h"
#include "codec/encoder.h"
#include "peer/trouble.h"

namespace oxcart {

Epoch::Epoch(Setting setting, View view, std::size_t rank)
    : setting_(std::move(setting)), view_(std::move(view)), rank_(rank) {}

std::vector<std::size_t> Epoch::others() const {
  std::vector<std::size_t> ranks;
  for (std::size_t rank = 0; rank < size(); ++rank) {
    if (rank != rank_) ranks.push_back(rank);
  }
  return ranks;
}

std::string Epoch::host() const {
  const auto towards = [this](const std::string& name) {
    return site().node->link(name).value_or(rpc::LinkStats{}).own_host;
  };
  std::string host = towards(setting_.options.broker);
  for (std::size_t rank = 0; rank < size() && host.empty(); ++rank) {
    host = towards(view_.members[rank].name);
  }
  return host.empty() ? "127.0.0.1" : host;
}

void Epoch::end(std::string reason) {
  is_over_ = true;
  setting_.strand->post(
      [self = shared_from_this(), reason = std::move(reason)] { self->end_now(reason); });
}

void Epoch::begin() {
  track(seating_);
  try {
    reducer_.start(shared_from_this(), std::exchange(setting_.options.make_backend, nullptr));
    if (rank_ == 0) return take_chair();
    take_seat();
  } catch (const std::exception& error) {
    end_now(error.what());
  }
}

void Epoch::take_chair() {
  std::vector<std::string> names;
  names.reserve(size());
  for (const Member& member : view_.members) names.push_back(member.name);
  chair_.emplace(std::move(names), site().rules);
  seating_->settle(Tree{});
}

void Epoch::take_seat() {
  call_chair("watch", {}, rpc::Duration::max(), [](rpc::Message&) {});
  call_chair("greet", {}, rpc::Duration::max(),
             [this](rpc::Message&) { seating_->settle(Tree{}); });
}

void Epoch::end_now(const std::string& reason) {
  if (ended_) return;
  is_over_ = true;
  ended_.emplace(
      rpc::ErrorKind::kGroupChanged,
      fmt::format("epoch {} of the {} has ended: {}", view_.epoch, setting_.resident, reason));
  if (chair_) chair_->adjourn({rpc::ErrorKind::kGroupChanged, reason});
  chair_.reset();
  for (const rpc::Future& call : calls_) call.cancel();
  // First, so that whoever learns of the end finds the group without this epoch.
  std::exchange(setting_.on_end, nullptr)(*this, {*ended_, tickets_held_, held_});
  inbox_.close(*ended_);
  for (const auto& promise : std::exchange(pending_, {})) promise->settle(*ended_);
  ticketed_.clear();
  reducer_.stop();
}

void Epoch::advance(rpc::TimePoint now) {
  if (!chair_) return;
  if (const auto name = chair_->deserter(now)) {
    return end_now(fmt::format("'{}' has left it, or was lost", *name));
  }
  setting_.strand->ring_by(chair_->expire(now));
}

void Epoch::on_request(std::string_view verb, const std::shared_ptr<rpc::Request>& request) {
  ByteReader in(request->message().body);
  const std::uint64_t rank = in.take_count();
  request->message().body = in.take_bytes(in.left());
  if (rank >= size() || view_.members[rank].name != request->caller()) {
    throw_malformed("a call's rank is not its caller's");
  }
  const rpc::TimePoint now = rpc::Clock::now();
  if (verb == "post") return on_letter(*request);
  if (chair_ && verb == "greet") return request->reply({});
  if (chair_ && verb == "hold") return chair_->on_hold(rank, request);
  if (chair_ && verb == "count") return chair_->on_count(request);
  if (chair_ && verb == "watch") {
    chair_->on_watch(rank, request);
  } else if (chair_ && verb == "propose") {
    chair_->on_propose(rank, request, now);
  } else {
    throw rpc::Error(rpc::ErrorKind::kNoSuchFunction, fmt::format("this member cannot {}", verb));
  }
  advance(now);
}

// Reductions.

TreeFuture Epoch::reduce(const std::shared_ptr<Reduction>& reduction) {
  on_strand(reduction->promise, [this, reduction] { propose(reduction); });
  return TreeFuture(reduction->promise);
}

void Epoch::propose(const std::shared_ptr<Reduction>& reduction) {
  if (!track(reduction->promise)) return;
  const rpc::TimePoint now = rpc::Clock::now();
  std::string body;
  put_proposal(body, {reduction->key, reduction->op, setting_.options.backend_name,
                      reduction->deadline - now});
  Encoder encoder(0);
  const rpc::Payload outline = encoder.encode(reduction->outline);
  // It is for the chair to say that time is up, so that all agree. This is for a silent chair.
  const rpc::Duration timeout =
      rpc::after(reduction->deadline, site().options.limits.dead_after) - now;
  call_chair("propose", {outline.schema, body.append(outline.body), {}}, timeout,
             [this, reduction](rpc::Message& verdict) { on_verdict(reduction, verdict); });
}

void Epoch::on_verdict(const std::shared_ptr<Reduction>& reduction, rpc::Message& verdict) {
  if (ended_) return;
  ByteReader in(verdict.body);
  if (const auto kind = in.take<Verdict>(); kind != Verdict::kOther) {
    pending_.erase(reduction->promise);
    return reduction->promise->settle(rpc::Error(kind, std::string(in.take_string())));
  }
  const std::uint64_t ticket = in.take_count();
  verdict.body = in.take_bytes(in.left());
  Tree merged = decode(verdict, site().rules);
  if (!merged.structure.matches(reduction->outline.structure)) {
    throw_malformed("the chair's outline is not this member's");
  }
  reduction->outline = std::move(merged);
  ticketed_.emplace(ticket, reduction->promise);
  reducer_.add(ticket, reduction);
}

void Epoch::hold(std::uint64_t ticket, Promise::Outcome outcome) {
  on_strand(nullptr, [this, ticket, outcome = std::move(outcome)] {
    if (ended_) return;
    const std::shared_ptr<Promise> promise = ticketed_.extract(ticket).mapped();
    pending_.erase(promise);
    held_.emplace(ticket, Held{promise, outcome});
    tickets_held_ = ticket + 1;
    std::string body;
    put_count(body, ticket);
    call_chair("hold", note(body), rpc::Duration::max(), [this, ticket](rpc::Message&) {
      Held held = std::move(held_.extract(ticket).mapped());
      held.promise->settle(std::move(held.outcome));
    });
  });
}

TreeFuture Epoch::count(std::string_view key, std::uint64_t round,
                        const std::map<std::size_t, std::int64_t>& samples) {
  std::string body;
  put_string(body, key);
  put_count(body, round);
  for (const auto& [rank, count] : samples) {
    put_count(body, rank);
    put_count(body, count);
  }
  const auto promise = std::make_shared<Promise>();
  on_strand(promise, [this, promise, body] {
    if (!track(promise)) return;
    call_chair("count", note(body), site().options.timeout, [this, promise](rpc::Message& reply) {
      promise->settle(Tree{{}, {static_cast<std::int64_t>(ByteReader(reply.body).take_count())}});
      pending_.erase(promise);
    });
  });
  return TreeFuture(promise);
}

// Letters.

void Epoch::send(std::span<const std::size_t> ranks, std::string_view label, const Tree& tree) {
  // Several ranks share one copy, which their links then need not make.
  const auto kept = std::make_shared<std::pair<Tree, Encoder>>(
      ranks.size() > 1 ? capture(tree) : tree, Encoder(site().options.limits.max_message_bytes));
  rpc::Payload payload = kept->second.encode(kept->first);
  if (ranks.size() > 1) payload.keeper = kept;
  post_to(ranks, label, std::string(1, '\0'), payload);
}

std::optional<Promise::Outcome> Epoch::send_outcome(std::span<const std::size_t> ranks,
                                                    std::string_view label,
                                                    const Promise::Outcome& outcome) {
  if (const auto* error = std::get_if<rpc::Error>(&outcome)) {
    std::string head(1, '\1');
    put(head, error->kind());
    for (const std::string& text : {error->type_name(), {error->what()}, error->traceback()}) {
      put_string(head, text);
    }
    post_to(ranks, label, head, {});
    return std::nullopt;
  }
  try {
    send(ranks, label, std::get<Tree>(outcome));
    return std::nullopt;
  } catch (const EncodeError&) {
    Promise::Outcome failure = Trouble::current().error;
    send_outcome(ranks, label, failure);
    return failure;
  }
}

void Epoch::post_to(std::span<const std::size_t> ranks, std::string_view label,
                    std::string_view head, rpc::Payload payload) {
  std::string body = header();
  put_string(body, label);
  payload.body = body.append(head).append(payload.body);
  const std::string function = Residence::function("post", setting_.resident);
  for (const std::size_t rank : ranks) {
    const std::string& name = view_.members.at(rank).name;
    setting_.strand->when_done(
        site().node->submit(name, function, payload, site().options.timeout),
        [self = shared_from_this(), name](const rpc::Future& call) {
          if (call.error() == nullptr) return;
          self->end_now(fmt::format("sending to '{}' failed: {}", name, call.error()->what()));
        });
  }
}

void Epoch::on_letter(rpc::Request& request) {
  rpc::Message& message = request.message();
  ByteReader in(message.body);
  const std::shared_ptr<Promise> promise = inbox_.meet(in.take_string());
  try {
    if (in.take<std::uint8_t>() == 0) {
      message.body = in.take_bytes(in.left());
      promise->settle(decode(message, site().rules));
    } else {
      const auto kind = in.take<rpc::ErrorKind>();
      const std::string type_name(in.take_string());
      const std::string text(in.take_string());
      promise->settle(kind == rpc::ErrorKind::kRemote
                          ? rpc::Error::remote(type_name, text, std::string(in.take_string()))
                          : rpc::Error(kind, text));
    }
  } catch (const EncodeError&) {
    promise->settle(Trouble::current().error);
  }
  request.reply({});
}

TreeFuture Epoch::receive(std::string_view label) { return TreeFuture(inbox_.meet(label)); }

Promise::Outcome Epoch::await(std::string_view label) {
  const std::shared_ptr<Promise> promise = inbox_.meet(label);
  promise->wait(rpc::kNever, nullptr);
  const auto* error = std::get_if<rpc::Error>(&promise->outcome());
  if (error != nullptr && is_over()) throw rpc::Error(*error);
  return promise->outcome();
}

// Helpers.

std::string Epoch::header() const {
  std::string out;
  put_count(out, view_.epoch);
  put(out, view_.id);
  put_count(out, rank_);
  return out;
}

void Epoch::call_chair(std::string_view verb, const rpc::Payload& payload, rpc::Duration timeout,
                       std::function<void(rpc::Message&)> then) {
  const std::string body = header().append(payload.body);
  const std::string& chair = view_.members.front().name;
  const auto call = calls_.insert(
      calls_.end(), site().node->submit(chair, Residence::function(verb, setting_.resident),
                                        {payload.schema, body, {}}, timeout));
  setting_.strand->when_done(
      *call, [self = shared_from_this(), call, then = std::move(then)](const rpc::Future& ended) {
        self->calls_.erase(call);
        try {
          then(ended.reply());
        } catch (const std::exception& error) {
          self->end_now(error.what());
        }
      });
}

bool Epoch::track(const std::shared_ptr<Promise>& promise) {
  if (ended_) {
    promise->settle(*ended_);
  } else {
    pending_.insert(promise);
  }
  return !ended_;
}

void Epoch::on_strand(const std::shared_ptr<Promise>& promise, std::function<void()> task) {
  const bool is_posted = setting_.strand->post([self = shared_from_this(), task = std::move(task)] {
    try {
      task();
    } catch (const std::exception& error) {
      self->end_now(error.what());
    }
  });
  if (!is_posted && promise) {
    promise->settle(rpc::Error(rpc::ErrorKind::kGroupChanged, "this member has left the group"));
  }
}

}  // namespace oxcart
