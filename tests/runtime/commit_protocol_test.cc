// The commit protocol, one message at a time. The simulator explores it at random.

#include "groups/agreement/commit_protocol.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>
#include <deque>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "oxcart/base/cases.h"

namespace oxcart {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

// The members 'a', 'b' and 'c', whose messages arrive at once unless their link is blocked.
class CommitTrio : public testing::Test {
 protected:
  static constexpr Duration kTimeout = 10s;

  struct Party {
    Member member;
    CommitProtocol protocol{{.group = "group", .backend = "", .timeout = kTimeout}};
    std::vector<std::string> outcomes{};  // "committed", or an error's message.
  };

  struct Message {
    char from;
    effect::StartCall call;
  };

  CommitTrio() {
    for (const char name : {'a', 'b', 'c'}) start(name);
    enter(1, "abc", "abc");
  }

  void start(char name) {
    parties_.erase(name);
    parties_[name].member = {{name}, ++last_id_};
  }

  /// The members `who` get the view of that epoch.
  void enter(std::uint64_t epoch, std::string_view members, std::string_view who) {
    View view{epoch, 100 + epoch, {}, true};
    for (const char name : members) view.members.push_back(parties_.at(name).member);
    for (const char name : who) protocol(name).enter(view, parties_.at(name).member, "", now);
    settle();
  }

  /// All propose, and those of `holders` then hold the result.
  void reduce(std::string_view holders) {
    for (auto& [name, party] : parties_) {
      party.protocol.propose({}, {"", ReduceOp::kSum, {{}, {Value{}}}, now + kTimeout}, now);
    }
    settle();
    for (const char name : holders) protocol(name).hold(0);
    settle();
  }

  void pass(Duration length) {
    now += length;
    for (auto& [name, party] : parties_) {
      if (party.protocol.next_deadline() <= now) party.protocol.advance(now);
    }
    settle();
  }

  /// Fails the calls from `from` that wait at a blocked link.
  void fail_blocked(char from) {
    for (const Message& message : std::exchange(waiting_, {})) {
      ASSERT_EQ(message.from, from);
      protocol(from).on_reply(message.call.call, rpc::Error(rpc::ErrorKind::kPeerLost, ""), now);
    }
    settle();
  }

  void settle() {
    for (bool is_busy = true; std::exchange(is_busy, false);) {
      for (auto& [name, party] : parties_) {
        for (; const auto effect = party.protocol.take_effect(); is_busy = true) {
          carry_out(name, *effect);
        }
      }
      for (Message& message : std::exchange(waiting_, {})) is_busy |= send(std::move(message));
    }
  }

  /// Gives a request to a member directly, and returns the message of its refusal.
  std::string refusal_of(char to, const std::string& caller, wire::GroupRequest request) {
    protocol(to).on_request(RequestId{++last_id_}, caller, std::move(request), now);
    return std::get<effect::Refuse>(protocol(to).take_effect().value()).error.what();
  }

  CommitProtocol& protocol(char name) { return parties_.at(name).protocol; }
  const std::vector<std::string>& outcomes(char name) { return parties_.at(name).outcomes; }

  TimePoint now;
  std::set<std::string> blocked;  // Such as "ab recall", for those calls from 'a' to 'b'.

 private:
  bool send(Message message) {
    const effect::StartCall& call = message.call;
    if (blocked.contains(message.from + call.to + " " + std::string(call.verb))) {
      waiting_.push_back(std::move(message));
      return false;
    }
    const auto id = RequestId{++last_id_};
    const Message& sent = delivered_[id] = std::move(message);
    protocol(sent.call.to[0])
        .on_request(
            id, {sent.from},
            wire::read_request<wire::GroupRequest>(sent.call.verb, sent.call.packet.payload()),
            now);
    return true;
  }

  void carry_out(char name, const CommitEffects::Effect& effect) {
    const auto answer = [this](RequestId request, const CallOutcome& outcome) {
      const Message& message = delivered_.at(request);
      protocol(message.from).on_reply(message.call.call, outcome, now);
    };
    const Cases cases{
        [&](const effect::StartCall& call) { waiting_.push_back({name, call}); },
        [&](const effect::CancelCall& cancel) {
          std::erase_if(waiting_, [&](const Message& each) {
            return each.from == name && each.call.call == cancel.call;
          });
        },
        [&](const effect::Reply& reply) { answer(reply.request, reply.packet.payload()); },
        [&](const effect::Refuse& refusal) { answer(refusal.request, refusal.error); },
        [&](const effect::Commit&) { parties_.at(name).outcomes.emplace_back("committed"); },
        [&](const effect::Abort& abort) {
          parties_.at(name).outcomes.emplace_back(abort.error.what());
        },
        [](const auto&) {}};
    std::visit(cases, effect);
  }

  std::map<char, Party> parties_;
  std::deque<Message> waiting_;
  std::map<RequestId, Message> delivered_;
  std::uint64_t last_id_ = 0;
};

TEST_F(CommitTrio, NobodyCommitsUntilAllHoldTheResult) {
  reduce("ab");
  for (const char name : {'a', 'b', 'c'}) EXPECT_THAT(outcomes(name), IsEmpty());
  protocol('c').hold(0);
  settle();
  for (const char name : {'a', 'b', 'c'}) EXPECT_THAT(outcomes(name), ElementsAre("committed"));
}

TEST_F(CommitTrio, ASurvivorWhoseAnswerIsLostIsAskedAgain) {
  blocked = {"ca hold", "bc recall"};
  reduce("abc");
  enter(2, "abc", "abc");
  EXPECT_THAT(outcomes('a'), ElementsAre("committed"));
  fail_blocked('b');
  blocked = {};
  EXPECT_THAT(outcomes('b'), IsEmpty());
  pass(InDoubtResolver::kPauseAfterError);
  EXPECT_THAT(outcomes('b'), ElementsAre("committed"));
}

TEST_F(CommitTrio, ARestartedPeerDoesNotAnswerForTheMemberWhoseNameItHas) {
  blocked = {"ca hold", "bc recall"};
  reduce("abc");
  enter(2, "abc", "abc");
  EXPECT_THAT(outcomes('a'), ElementsAre("committed"));
  start('c');
  blocked = {};
  enter(3, "abc", "ac");
  EXPECT_THAT(outcomes('b'), IsEmpty());
  enter(3, "abc", "b");
  EXPECT_THAT(outcomes('b'), ElementsAre("committed"));
}

TEST_F(CommitTrio, SurvivorsAgreeThoughTheMemberThatLacksAResultDiesAfterTellingOnlyOne) {
  blocked = {"bc recall"};
  reduce("ab");
  enter(2, "abc", "abc");
  EXPECT_THAT(outcomes('a'), ElementsAre(HasSubstr("epoch 1 of the group has ended")));
  enter(3, "ab", "ab");
  EXPECT_THAT(outcomes('b'), ElementsAre(HasSubstr("epoch 1 of the group has ended")));
}

TEST_F(CommitTrio, AResultInDoubtIsGivenUpAtTheTimeout) {
  reduce("ab");
  protocol('a').end_epoch("of a test", now);
  pass(kTimeout - 1ns);
  EXPECT_THAT(outcomes('a'), IsEmpty());
  pass(1ns);
  EXPECT_THAT(outcomes('a'), ElementsAre(HasSubstr("has ended: of a test")));
}

TEST_F(CommitTrio, OneMembersFailureReachesAllAsItself) {
  reduce("");
  protocol('b').fail({rpc::ErrorKind::kOther, "no such card"}, now);
  settle();
  enter(2, "abc", "abc");
  for (const char name : {'a', 'b', 'c'}) {
    EXPECT_THAT(outcomes(name), ElementsAre("a reduction failed on 'b': no such card"));
  }
}

TEST_F(CommitTrio, RequestsThatBreakTheProtocolAreRefusedAndHarmNothing) {
  reduce("b");
  const wire::Header of_b{1, 101, 1};
  EXPECT_THAT(refusal_of('a', "c", wire::Greet{of_b}), HasSubstr("not its caller's"));
  EXPECT_THAT(refusal_of('a', "b", wire::Greet{{1, 101, 3}}), HasSubstr("not its caller's"));
  EXPECT_THAT(refusal_of('a', "b", wire::Greet{{1, 7, 1}}), HasSubstr("has moved on"));
  EXPECT_THAT(refusal_of('a', "b", wire::Watch{of_b, {}}), HasSubstr("watches twice"));
  EXPECT_THAT(refusal_of('a', "b", wire::Hold{of_b, 0}), HasSubstr("holds a result twice"));
  EXPECT_THAT(refusal_of('a', "b", wire::Hold{of_b, 1}), HasSubstr("has no ticket"));
  EXPECT_THAT(refusal_of('c', "b", wire::Hold{of_b, 0}), HasSubstr("not the coordinator"));
  EXPECT_THAT(refusal_of('c', "b", wire::Dismiss{of_b}), HasSubstr("only the coordinator"));
  for (const char name : {'a', 'c'}) protocol(name).hold(0);
  settle();
  for (const char name : {'a', 'b', 'c'}) EXPECT_THAT(outcomes(name), ElementsAre("committed"));
}

}  // namespace
}  // namespace oxcart
