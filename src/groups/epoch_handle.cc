#include "groups/epoch_handle.h"

#include <fmt/format.h>

#include <exception>
#include <utility>
#include <variant>

#include "codec/decoder.h"
#include "codec/encoder.h"
#include "groups/commit_driver.h"
#include "runtime/background_error.h"

namespace oxcart {

std::string GroupContext::host(const View& view) const {
  const auto towards = [this](const std::string& name) {
    return peer.node->link(name).value_or(rpc::LinkStats{}).own_host;
  };
  std::string host = towards(broker);
  for (std::size_t rank = 0; rank < view.members.size() && host.empty(); ++rank) {
    host = towards(view.members[rank].name);
  }
  return host.empty() ? "127.0.0.1" : host;
}

EpochHandle::EpochHandle(GroupContext group, CommitDriver& driver, View view, std::size_t rank)
    : group_(std::move(group)), driver_(driver), view_(std::move(view)), rank_(rank) {}

bool EpochHandle::defaults_to_gloo() const {
  return !is_extended() ||
         (features_.load() & (kInsecureGroup | kGroupOnOneHost)) == kInsecureGroup;
}

void EpochHandle::start(const GroupSetup& setup) {
  reducer_.start(shared_from_this(), setup.make_backend);
}

void EpochHandle::close(const effect::EndEpoch& end) {
  group_.executor->assert_current();
  is_over_ = true;
  ended_ = end.reason;
  ready_->settle(end.error);
  inbox_.close(end.error);
  for (const auto& [promise, call] : std::exchange(questions_, {})) {
    if (call) call->cancel();
    promise->settle(end.error);
  }
  reducer_.stop();
}

void EpochHandle::in_epoch(const std::shared_ptr<Promise>& promise, std::function<void()> task) {
  const bool is_posted =
      group_.executor->post([this, self = shared_from_this(), promise, task = std::move(task)] {
        group_.executor->assert_current();
        try {
          if (!ended_) return task();
          if (promise) promise->settle(*ended_);
        } catch (const std::exception& error) {
          if (!ended_) driver_.on_call_failed(BackgroundError::current().error, error.what());
        }
      });
  if (!is_posted && promise) {
    promise->settle(rpc::Error(rpc::ErrorKind::kGroupChanged, "this member has left the group"));
  }
}

// Reductions.

TreeFuture EpochHandle::reduce(const std::shared_ptr<Reduction>& reduction) {
  in_epoch(reduction->promise, [this, reduction] { driver_.propose(reduction); });
  return TreeFuture(reduction->promise);
}

void EpochHandle::run(effect::RunReduction order, const std::shared_ptr<Reduction>& reduction) {
  features_ = order.features;
  reduction->outline = std::move(order.outline);
  reducer_.add(order.ticket, reduction);
}

void EpochHandle::hold(std::uint64_t ticket, Promise::Outcome outcome) {
  in_epoch(nullptr,
           [this, ticket, outcome = std::move(outcome)] { driver_.hold(ticket, outcome); });
}

void EpochHandle::fail(rpc::Error error) {
  in_epoch(nullptr, [this, error = std::move(error)] { driver_.fail(error); });
}

void EpochHandle::end(std::string reason) {
  is_over_ = true;
  in_epoch(nullptr, [this, reason = std::move(reason)] { driver_.end_epoch(reason); });
}

// Messages between members.

void EpochHandle::send(std::span<const std::size_t> ranks, std::string_view label,
                       const Tree& tree) {
  // Several ranks share one copy, which their links then need not make.
  const auto kept = std::make_shared<std::pair<Tree, Encoder>>(
      ranks.size() > 1 ? capture(tree) : tree,
      Encoder(peer_context().options.limits.max_message_bytes));
  rpc::Payload payload = kept->second.encode(kept->first);
  if (ranks.size() > 1) payload.keeper = kept;
  post_to(ranks, {.header = header(), .label = std::string(label), .tree_body = payload.body},
          payload);
}

std::optional<Promise::Outcome> EpochHandle::send_outcome(std::span<const std::size_t> ranks,
                                                          std::string_view label,
                                                          const Promise::Outcome& outcome) {
  if (const auto* error = std::get_if<rpc::Error>(&outcome)) {
    post_to(ranks, {header(), std::string(label), *error}, {});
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

void EpochHandle::post_to(std::span<const std::size_t> ranks, const wire::Post& post,
                          rpc::Payload tree) {
  const wire::Packet packet = wire::write(post);
  tree.body = packet.body;
  const std::string function = ServiceRouter::function(wire::Post::kVerb, group_.service);
  for (const std::size_t rank : ranks) {
    const std::string& name = view_.members.at(rank).name;
    when_done(peer_context().node->submit(name, function, tree, peer_context().options.timeout),
              *group_.executor, [this, self = shared_from_this(), &name](const rpc::Future& call) {
                group_.executor->assert_current();
                const rpc::Error* error = call.error();
                if (error == nullptr || ended_) return;
                driver_.on_call_failed(
                    *error, fmt::format("sending to '{}' failed: {}", name, error->what()));
              });
  }
}

void EpochHandle::deliver(const wire::Post& post, rpc::Message& message) {
  const std::shared_ptr<Promise> promise = inbox_.promise_for(post.label);
  if (post.error) return promise->settle(*post.error);
  message.body = post.tree_body;
  try {
    promise->settle(decode(message, peer_context().rules));
  } catch (const EncodeError&) {
    promise->settle(BackgroundError::current().error);
  }
}

TreeFuture EpochHandle::receive(std::string_view label) {
  return TreeFuture(inbox_.promise_for(label));
}

Promise::Outcome EpochHandle::await(std::string_view label) {
  const std::shared_ptr<Promise> promise = inbox_.promise_for(label);
  promise->wait(kNever, nullptr);
  const auto* error = std::get_if<rpc::Error>(&promise->outcome());
  if (error != nullptr && is_over()) throw rpc::Error(*error);
  return promise->outcome();
}

// Questions to the coordinator's `SampleCounter`.

template <typename Request>
TreeFuture EpochHandle::ask_coordinator(Request request) {
  const auto promise = std::make_shared<Promise>();
  in_epoch(promise, [this, promise, request = std::move(request)] {
    group_.executor->assert_current();
    std::optional<rpc::Future>& call = questions_[promise];
    call = peer_context().submit(view_.members.front().name, group_.service, request,
                                 peer_context().options.timeout);
    when_done(*call, *group_.executor, [self = shared_from_this(), promise](const auto& ended) {
      self->on_answer(promise, ended);
    });
  });
  return TreeFuture(promise);
}

void EpochHandle::on_answer(const std::shared_ptr<Promise>& promise, const rpc::Future& call) {
  group_.executor->assert_current();
  if (ended_) return;
  try {
    // A coordinator of the first release does not know "share". Its answer counts as 0.
    const bool is_unknown =
        call.error() != nullptr && call.error()->kind() == rpc::ErrorKind::kNoSuchFunction;
    const std::uint64_t count = is_unknown ? 0 : wire::read_reply<wire::Count>(call.reply()).value;
    promise->settle(Tree{{}, {static_cast<std::int64_t>(count)}});
    questions_.erase(promise);
  } catch (const std::exception& error) {
    driver_.on_call_failed(BackgroundError::current().error, error.what());
  }
}

TreeFuture EpochHandle::count(std::string_view key, std::uint64_t round,
                              const std::map<std::size_t, std::int64_t>& samples) {
  wire::CountSamples request{header(), std::string(key), round, {}};
  for (const auto& [rank, count] : samples) request.entries.push_back({rank, count});
  return ask_coordinator(std::move(request));
}

TreeFuture EpochHandle::report_share(std::string_view key, const ShareReport& report) {
  return ask_coordinator(wire::ReportShare{header(), std::string(key), report});
}

}  // namespace oxcart
