#include "groups/agreement/coordinator.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "codec/decoder.h"
#include "codec/encoder.h"
#include "groups/collectives/outline.h"
#include "runtime/background_error.h"
#include "runtime/peer_context.h"

namespace oxcart {
namespace {

constexpr std::uint8_t kFunctionOp = 255;
constexpr int kMissesToDismiss = 2;
constexpr std::int64_t kMostSamples = std::numeric_limits<std::int64_t>::max();

Proposal take_proposal(rpc::Message& message) {
  ByteReader in(message.body);
  Proposal proposal;
  proposal.key = in.take_string();
  if (const auto op = in.take<ReduceOp>(); op <= ReduceOp::kMax) proposal.op = op;
  proposal.backend = in.take_string();
  proposal.adaptive_wait = rpc::Duration(in.take_count());
  message.body = in.take_bytes(in.left());
  return proposal;
}

std::string method_of(const Proposal& proposal) {
  return proposal.op
             ? fmt::format("op '{}' on the backend '{}'", name_of(*proposal.op), proposal.backend)
             : "a function as op";
}

std::string refusal(Verdict verdict, std::string_view message) {
  std::string body;
  put(body, verdict);
  put_string(body, message);
  return body;
}

// The coordinator's own call goes last, since it may leave as soon as that is answered.
void answer_all(const std::vector<Coordinator::Call>& calls, const rpc::Payload& payload) {
  for (const Coordinator::Call& call : std::views::reverse(calls)) {
    if (call) call->reply(payload);
  }
}

void fail_all(const std::vector<Coordinator::Call>& calls, const rpc::Error& error) {
  for (const Coordinator::Call& call : calls) {
    if (call) call->fail(error);
  }
}

}  // namespace

void put_proposal(std::string& out, const Proposal& proposal) {
  put_string(out, proposal.key);
  put(out, proposal.op ? static_cast<std::uint8_t>(*proposal.op) : kFunctionOp);
  put_string(out, proposal.backend);
  put_count(out, std::max(proposal.adaptive_wait, rpc::Duration::zero()).count());
}

void Coordinator::on_watch(std::size_t rank, Call call, GroupFeatures features,
                           rpc::TimePoint now) {
  seats_[rank].watch = std::move(call);
  seats_[rank].features = features;
  for (const Call& early : std::exchange(seats_[rank].early, {})) on_propose(rank, early, now);
}

void Coordinator::on_propose(std::size_t rank, const Call& call, rpc::TimePoint now) {
  if (!seats_[rank].features) return seats_[rank].early.push_back(call);
  seats_[rank].misses = 0;
  const Proposal proposal = take_proposal(call->message());
  const std::size_t size = names_.size();
  auto& [meetings, attended] = agendas_[proposal.key];
  attended.resize(size);
  if (attended[rank] == meetings.size()) {
    meetings.push_back({std::vector<Call>(size), std::vector<Proposal>(size), now});
  }
  PendingReduction& meeting = meetings[attended[rank]++];
  meeting.calls[rank] = call;
  meeting.proposals[rank] = proposal;
  meeting.deadline = std::min(meeting.deadline, rpc::after(now, proposal.adaptive_wait));
  if (!meeting.failure.empty()) call->reply(note(meeting.failure));
  if (++meeting.came < size) return;

  if (meeting.failure.empty()) decide(meeting);
  meetings.pop_front();
  for (std::size_t& count : attended) --count;
  if (meetings.empty()) agendas_.erase(proposal.key);
}

void Coordinator::decide(PendingReduction& meeting) {
  try {
    const Tree outline = merge(meeting);
    Encoder encoder(0);
    const rpc::Payload payload = encoder.encode(outline);
    GroupFeatures features = ~GroupFeatures{0};
    for (const Seat& seat : seats_) features &= seat.features.value();
    std::string body;
    if ((features & kExtendedGroup) != 0) {
      put(body, kFeaturesFollow);
      put_count(body, features);
    }
    put(body, Verdict::kOther);
    put_count(body, next_ticket_++);
    answer_all(meeting.calls, {payload.schema, body.append(payload.body), {}});
  } catch (const std::exception& error) {
    const bool is_mismatch = BackgroundError::current().error.kind() == Verdict::kBatch;
    answer_all(meeting.calls,
               note(refusal(is_mismatch ? Verdict::kBatch : Verdict::kEncode, error.what())));
  }
}

Tree Coordinator::merge(const PendingReduction& meeting) const {
  const std::string method = method_of(meeting.proposals[0]);
  std::vector<Tree> outlines;
  for (std::size_t rank = 0; rank < names_.size(); ++rank) {
    if (const std::string other = method_of(meeting.proposals[rank]); other != method) {
      throw BatchError(fmt::format("the members differ: '{}' has {}, and '{}' has {}", names_[0],
                                   method, names_[rank], other));
    }
    outlines.push_back(decode(meeting.calls[rank]->message(), rules_));
  }
  return merge_outlines(outlines, names_, meeting.proposals[0].op.value_or(ReduceOp::kSum));
}

void Coordinator::on_hold(std::size_t rank, const Call& call) {
  const std::uint64_t ticket = ByteReader(call->message().body).take_count();
  std::vector<Call>& calls = holders_[ticket];
  calls.resize(names_.size());
  calls[rank] = call;
  if (std::ranges::find(calls, nullptr) != calls.end()) return;
  answer_all(calls, {});
  holders_.erase(ticket);
}

void Coordinator::on_count(std::size_t rank, const Call& call) {
  seats_[rank].misses = 0;
  ByteReader in(call->message().body);
  Count& count = counts_[std::string(in.take_string())];
  const std::uint64_t round = in.take_count();
  if (round > count.round) count = {round, {}};
  count.samples.resize(names_.size());
  while (in.left() > 0 && round == count.round) {
    std::int64_t& samples = count.samples.at(in.take_count());
    samples = std::max(samples, static_cast<std::int64_t>(in.take_count()));
  }
  std::int64_t total = round < count.round ? kMostSamples : 0;  // An earlier round was full.
  for (const std::int64_t samples : count.samples) total += std::min(samples, kMostSamples - total);
  std::string body;
  put_count(body, total);
  call->reply(note(body));
}

void Coordinator::on_share(std::size_t rank, const Call& call) {
  seats_[rank].misses = 0;
  ByteReader in(call->message().body);
  BatchCount& batch =
      batches_.try_emplace(std::string(in.take_string()), names_.size()).first->second;
  std::string body;
  put_count(body, batch.take(rank, take_share_report(in)) ? 1 : 0);
  call->reply(note(body));
}

rpc::TimePoint Coordinator::expire(rpc::TimePoint now) {
  rpc::TimePoint next = rpc::kNever;
  for (auto& [key, agenda] : agendas_) {
    for (PendingReduction& meeting : agenda.meetings) {
      if (!meeting.failure.empty()) continue;
      if (now < meeting.deadline) {
        next = std::min(next, meeting.deadline);
      } else {
        time_out(key, meeting, now);
      }
    }
  }
  return next;
}

void Coordinator::time_out(const std::string& key, PendingReduction& meeting, rpc::TimePoint now) {
  // Newcomers alone cannot go on without a member that has worked: it has the state that they lack.
  bool only_newcomers_wait = next_ticket_ == 0;
  for (std::size_t rank = 0; rank < names_.size(); ++rank) {
    if (meeting.calls[rank] && !newcomers_[rank]) only_newcomers_wait = false;
  }
  std::vector<std::string_view> late;
  std::vector<std::string_view> dismissed;
  for (std::size_t rank = 0; rank < names_.size(); ++rank) {
    if (meeting.calls[rank]) continue;
    late.emplace_back(names_[rank]);
    if (only_newcomers_wait && !newcomers_[rank]) continue;
    Seat& seat = seats_[rank];
    if (meeting.began < seat.missed_at) continue;  // Those that waited side by side are one miss.
    seat.missed_at = now;
    if (++seat.misses == kMissesToDismiss && (seat.features.value_or(0) & kExtendedGroup) != 0) {
      absentees_.push_back(rank);
      dismissed.emplace_back(names_[rank]);
    }
  }
  std::string message = fmt::format("'{}' did not take part in time", fmt::join(late, "', '"));
  if (!key.empty()) message += fmt::format(", for the key '{}'", key);
  if (!dismissed.empty()) {
    message += fmt::format("; the group goes on without '{}'", fmt::join(dismissed, "', '"));
  }
  meeting.failure = refusal(Verdict::kTimeout, message);
  answer_all(meeting.calls, note(meeting.failure));
}

std::optional<std::string> Coordinator::deserter(rpc::TimePoint now) const {
  for (std::size_t rank = 0; rank < names_.size(); ++rank) {
    if (seats_[rank].watch && !seats_[rank].watch->wanted(now)) return names_[rank];
  }
  return std::nullopt;
}

void Coordinator::adjourn(const rpc::Error& error) {
  for (const Seat& seat : seats_) {
    fail_all({seat.watch}, error);
    fail_all(seat.early, error);
  }
  for (const auto& [ticket, calls] : holders_) fail_all(calls, error);
  for (const auto& [key, agenda] : agendas_) {
    for (const PendingReduction& meeting : agenda.meetings) fail_all(meeting.calls, error);
  }
}

}  // namespace oxcart
