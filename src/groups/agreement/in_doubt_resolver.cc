#include "groups/agreement/in_doubt_resolver.h"

#include <algorithm>
#include <cstddef>
#include <utility>
#include <variant>

namespace oxcart {
namespace {

constexpr std::size_t kEpochsRemembered = 1024;

// Nothing if the call has failed, or its reply is malformed.
std::optional<std::uint64_t> answer_in(const CallOutcome& outcome) {
  const auto* reply = std::get_if<rpc::Payload>(&outcome);
  try {
    return reply != nullptr ? std::optional(wire::read<wire::Count>(*reply).value) : std::nullopt;
  } catch (const EncodeError&) {
    return std::nullopt;
  }
}

}  // namespace

void InDoubtResolver::add(UnresolvedResults results, TimePoint now) {
  if (history_.size() == kEpochsRemembered) history_.pop_front();
  history_.push_back({results.view.id, results.tickets_held});
  if (!results.in_doubt.empty()) inquiries_.push_back({std::move(results), after(now, timeout_)});
}

std::optional<std::uint64_t> InDoubtResolver::tickets_held(std::uint64_t view_id) const {
  const auto found = std::ranges::find(history_, view_id, &PastEpoch::view_id);
  return found != history_.end() ? std::optional(found->tickets_held) : std::nullopt;
}

void InDoubtResolver::on_view(const View& view, const Member& self, TimePoint now,
                              CommitEffects& effects) {
  for (Inquiry& inquiry : inquiries_) {
    cancel_questions(inquiry, effects);
    inquiry.state = Inquiry::State::kAsking;
    for (const Member& member : view.members) {
      if (member == self || !inquiry.results.view.rank_of(member)) continue;
      inquiry.questions.push_back({.member = member, .ask_at = now});
    }
  }
  advance(now, effects);
}

void InDoubtResolver::on_reply(GroupCallId call, const CallOutcome& outcome, TimePoint now,
                               CommitEffects& effects) {
  for (Inquiry& inquiry : inquiries_) {
    const auto question = std::ranges::find(inquiry.questions, call, &Question::call);
    if (question == inquiry.questions.end()) continue;
    if (const std::optional<std::uint64_t> answer = answer_in(outcome)) {
      inquiry.questions.erase(question);
      on_answer(inquiry, *answer);
    } else {
      // A link between two survivors can fail and heal without any new view.
      *question = {.member = question->member, .ask_at = after(now, kPauseAfterError)};
    }
    return advance(now, effects);
  }
}

// The member that lacks a result may die before the others ask it, so this one passes the news on.
void InDoubtResolver::on_answer(Inquiry& inquiry, std::uint64_t tickets_held) {
  UnresolvedResults& results = inquiry.results;
  results.tickets_held = std::min(results.tickets_held, tickets_held);
  const auto past = std::ranges::find(history_, results.view.id, &PastEpoch::view_id);
  if (past != history_.end()) past->tickets_held = results.tickets_held;
}

void InDoubtResolver::advance(TimePoint now, CommitEffects& effects) {
  for (Inquiry& inquiry : inquiries_) {
    if (inquiry.state == Inquiry::State::kAsking && inquiry.questions.empty()) {
      resolve(inquiry, inquiry.results.tickets_held, effects);
    } else if (now >= inquiry.deadline) {
      resolve(inquiry, 0, effects);
    }
    const wire::Recall recall{{inquiry.results.view.epoch, inquiry.results.view.id}};
    for (Question& question : inquiry.questions) {
      if (question.call || now < question.ask_at) continue;
      question.call = effects.call(question.member, recall, timeout_);
    }
  }
  inquiries_.remove_if([](const Inquiry& inquiry) { return inquiry.results.in_doubt.empty(); });
}

TimePoint InDoubtResolver::next_deadline() const {
  TimePoint next = kNever;
  for (const Inquiry& inquiry : inquiries_) {
    next = std::min(next, inquiry.deadline);
    for (const Question& question : inquiry.questions) {
      if (!question.call) next = std::min(next, question.ask_at);
    }
  }
  return next;
}

void InDoubtResolver::give_up(CommitEffects& effects) {
  for (Inquiry& inquiry : std::exchange(inquiries_, {})) resolve(inquiry, 0, effects);
}

void InDoubtResolver::cancel_questions(Inquiry& inquiry, CommitEffects& effects) {
  for (const Question& question : std::exchange(inquiry.questions, {})) {
    if (question.call) effects.add(effect::CancelCall{*question.call});
  }
}

void InDoubtResolver::resolve(Inquiry& inquiry, std::uint64_t held_by_all, CommitEffects& effects) {
  cancel_questions(inquiry, effects);
  for (const auto& [ticket, reduction] : std::exchange(inquiry.results.in_doubt, {})) {
    if (ticket < held_by_all) {
      effects.add(effect::Commit{reduction});
    } else {
      effects.add(effect::Abort{reduction, inquiry.results.error});
    }
  }
}

}  // namespace oxcart
