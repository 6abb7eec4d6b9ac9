// The session, with frames carried by hand and a clock that the test sets.

#include "protocol/session.h"

#include <deque>
#include <utility>

#include "call.h"
#include "os/memory.h"
#include "support.h"

namespace oxcart::rpc {
namespace {

constexpr std::uint64_t kCallBytes = 976;  // With its overhead, it takes 2,000 bytes of credit.
constexpr Limits kLimits{.max_message_bytes = 10'000, .max_queued_bytes = 4000};

struct Side final : FrameSink {
  Side(std::string peer, const Limits& limits) : session(std::move(peer), limits) {}

  void send(const FrameHeader& header, std::string_view name, Parcel& parcel, bool) override {
    Frame& frame = sent.emplace_back();
    frame.header = header;
    frame.name = texts.emplace_back(name);
    frame.schema = texts.emplace_back(parcel.schema);
    frame.message.body = texts.emplace_back(parcel.body);
    for (const Cargo& cargo : parcel.blocks) {
      frame.message.blocks.push_back(copy_to_block(cargo.bytes));
    }
  }

  Frame next() {
    Frame frame = std::move(sent.at(0));
    sent.pop_front();
    return frame;
  }

  const Error& error(std::size_t index) const { return std::get<Error>(ended.at(index).outcome); }

  Session session;
  Session::Endings ended;
  std::deque<Frame> sent;
  std::deque<std::string> texts;
};

struct Served {
  Frame frame;
  std::atomic<bool> abandoned{false};
  Session::Arrival arrival{};
};

class Sessions : public testing::Test {
 protected:
  void open(const Limits& agreed = kLimits) {
    client.session.open(client, agreed, now, client.ended);
    server.session.open(server, agreed, now, server.ended);
  }

  /// Zero when there is no credit.
  CallId call(std::string_view function, std::string_view body = {}, TimePoint deadline = kNever,
              std::string_view schema = {}) {
    const auto id = client.session.begin_call(function, schema.size() + body.size(), deadline,
                                              std::make_shared<Call>());
    Parcel parcel{schema, body, {}};
    if (id) client.session.send_call(*id, parcel, now, client.ended);
    return id.value_or(0);
  }

  void to_server(Frame frame) {
    if (frame.header.kind != FrameKind::kRequest) {
      server.session.receive(frame, now, server.ended);
      return;
    }
    Served& request = served.emplace_back();
    request.frame = std::move(frame);
    request.arrival = server.session.receive_request(request.frame, request.abandoned, now);
  }

  void to_client(Frame frame) { client.session.receive(frame, now, client.ended); }

  void deliver() {
    while (!client.sent.empty() || !server.sent.empty()) {
      client.sent.empty() ? to_client(server.next()) : to_server(client.next());
    }
  }

  void reply(std::size_t index, std::string_view body = {}) {
    Parcel parcel{{}, body, {}};
    server.session.reply(served.at(index).arrival.ticket, parcel);
  }

  std::string objection(const FrameHeader& header, std::string_view body = {}) {
    Frame frame{header, "f", {}, {}};
    frame.message.body = body;
    return thrown<ProtocolError>([&] { to_server(std::move(frame)); });
  }

  const std::string payload = std::string(kCallBytes, 'x');
  TimePoint now{1000s};
  Side client{"server", kLimits};
  Side server{"client", kLimits};
  std::deque<Served> served;
};

TEST_F(Sessions, NumberFramesAndAcknowledgeThemInAnswers) {
  open();
  call("f", "one");
  const CallId second = call("g", "two");
  EXPECT_EQ(client.sent.at(0).header.sequence, 1);
  EXPECT_EQ(client.sent.at(1).header.sequence, 2);
  deliver();
  EXPECT_TRUE(server.session.is_busy());
  reply(1, "TWO");
  const FrameHeader answer = server.sent.at(0).header;
  EXPECT_EQ(answer.sequence, 1);
  EXPECT_EQ(answer.ack, 2);
  EXPECT_EQ(answer.call, second);
  server.session.fail(served[0].arrival.ticket, Error(ErrorKind::kNoSuchFunction, "no f"));
  deliver();
  EXPECT_EQ(std::get<Message>(client.ended.at(0).outcome).body, "TWO");
  EXPECT_EQ(client.error(1).kind(), ErrorKind::kNoSuchFunction);
  EXPECT_FALSE(client.session.is_busy() || server.session.is_busy());
}

TEST_F(Sessions, SendABareAcknowledgementAfterSoManyFrames) {
  open();
  for (std::uint64_t i = 1; i <= Sequencer::kAckEvery; ++i) {
    ASSERT_TRUE(server.sent.empty());
    call("f" + std::to_string(i));
    to_server(client.next());
  }
  const FrameHeader ack = server.sent.at(0).header;
  EXPECT_EQ(ack.kind, FrameKind::kAck);
  EXPECT_EQ(ack.sequence, 0);
  EXPECT_EQ(ack.ack, Sequencer::kAckEvery);
  for (std::size_t i = 0; i < served.size(); ++i) reply(i);
  deliver();
  EXPECT_EQ(client.ended.size(), Sequencer::kAckEvery);
}

TEST_F(Sessions, SendARepeatedSchemaOnceEvenWhenSlotsCollide) {
  open({});
  call("f", {}, kNever, "schema");
  call("f", {}, kNever, "schema");
  EXPECT_EQ(client.sent.at(0).schema, "schema");
  EXPECT_EQ(client.sent.at(1).schema, "");
  std::vector<std::string> schemas{"schema", "schema"};
  for (int i = 0; i < 1000; ++i) schemas.push_back(std::to_string(i % 400));
  schemas.insert(schemas.end(), {"", noise(SchemaTable::kMaxSchemaBytes + 1)});
  for (std::size_t i = 2; i < schemas.size(); ++i) call("f", {}, kNever, schemas[i]);
  deliver();
  for (std::size_t i = 0; i < schemas.size(); ++i) {
    ASSERT_EQ(*served.at(i).frame.message.schema, schemas[i]);
  }
}

TEST_F(Sessions, GiveCreditPerFunctionAndReturnItWithTheAnswer) {
  open();
  EXPECT_NE(call("f", payload), 0);
  EXPECT_EQ(call("f", payload + "x"), 0);
  EXPECT_NE(call("f", payload), 0);
  EXPECT_EQ(call("f"), 0);
  EXPECT_NE(call("large", noise(10'000)), 0);
  EXPECT_EQ(call("large"), 0);
  EXPECT_CONTAINS(thrown<Error>([&] { call("g", noise(10'001)); }), "max_message_bytes");
  deliver();
  reply(0);
  EXPECT_EQ(call("f"), 0);
  deliver();
  EXPECT_NE(call("f", payload), 0);
}

TEST_F(Sessions, SendTheBacklogInOrderWithinASmallerWindow) {
  call("f", payload);
  call("f", "second");
  call("g", "third");
  call("h", noise(5000));
  open({.max_message_bytes = 1000, .max_queued_bytes = 2000});
  deliver();
  ASSERT_EQ(served.size(), 2);
  EXPECT_EQ(served[0].frame.name, "f");
  EXPECT_EQ(served[1].frame.name, "g");
  EXPECT_EQ(client.error(0).kind(), ErrorKind::kEncode);
  EXPECT_FALSE(client.error(0).may_have_run());
  reply(0);
  deliver();
  EXPECT_EQ(served.at(2).frame.message.body, "second");
}

TEST_F(Sessions, ExpireACallOnItsDeadlineAndNotBefore) {
  open();
  call("f", {}, now + 5s);
  call("f", {}, now + 9s);
  EXPECT_EQ(client.session.expire(now + 5s - 1ns, {}, client.ended), now + 5s);
  EXPECT_TRUE(client.ended.empty());
  EXPECT_EQ(client.session.expire(now + 5s, {}, client.ended), now + 9s);
  ASSERT_EQ(client.ended.size(), 1);
  EXPECT_EQ(client.error(0).kind(), ErrorKind::kTimeout);
  EXPECT_TRUE(client.error(0).may_have_run());
  deliver();
  EXPECT_TRUE(served.at(0).abandoned.load());
  EXPECT_FALSE(served.at(1).abandoned.load());
}

TEST_F(Sessions, SendTheTimeLeftSoThatClocksNeedNotAgree) {
  call("f", {}, now + 5s);
  call("g", {}, kNever);
  call("h", {}, now + 1s);
  now += 2s;
  open();
  now = TimePoint(7s);
  deliver();
  EXPECT_EQ(served.at(0).arrival.deadline, now + 3s);
  EXPECT_EQ(served.at(1).arrival.deadline, kNever);
  EXPECT_EQ(served.at(2).arrival.deadline, now);
}

TEST_F(Sessions, NeverSendACallThatEndedInTheBacklog) {
  call("f", payload, now);
  client.session.cancel(call("f", payload), client.ended);
  EXPECT_EQ(client.session.expire(now, "refused", client.ended), kNever);
  EXPECT_EQ(client.error(0).kind(), ErrorKind::kCancelled);
  EXPECT_CONTAINS(client.error(1).what(), "waiting for a link to 'server' (refused)");
  EXPECT_FALSE(client.error(0).may_have_run() || client.error(1).may_have_run());
  open();
  EXPECT_TRUE(client.sent.empty());
  EXPECT_EQ(client.session.outgoing_calls(), 0);
}

TEST_F(Sessions, KeepACancelledCallsCreditUntilItsAnswer) {
  open();
  const CallId id = call("f", noise(4000));
  client.session.cancel(id, client.ended);
  client.session.cancel(id, client.ended);
  EXPECT_EQ(client.sent.size(), 2);
  EXPECT_EQ(call("f"), 0);
  to_server(client.next());
  reply(0);  // It crosses the cancellation.
  deliver();
  EXPECT_EQ(client.ended.size(), 1);
  EXPECT_TRUE(client.error(0).may_have_run());
  EXPECT_NE(call("f"), 0);
}

TEST_F(Sessions, StartAfreshAfterALoss) {
  open();
  call("f", payload, kNever, "schema");
  deliver();
  client.session.lose("cut", client.ended);
  server.session.lose("cut", server.ended);
  EXPECT_STREQ(client.error(0).what(), "the call to 'f' on 'server' was lost: cut");
  EXPECT_TRUE(client.error(0).may_have_run());
  EXPECT_TRUE(served.at(0).abandoned.load());

  open();
  call("f", payload, kNever, "schema");
  EXPECT_EQ(client.sent.at(0).header.sequence, 1);
  deliver();
  EXPECT_EQ(served.size(), 2);
  reply(0);
  EXPECT_TRUE(server.sent.empty());
}

TEST_F(Sessions, LearnFromAGoodbyeWhichCallsCannotHaveRun) {
  open();
  call("read");
  call("unread");
  to_server(client.next());
  server.session.say_goodbye(Error(ErrorKind::kOther, "closed"), server.ended);
  to_client(server.next());
  client.session.lose("closed", client.ended);
  ASSERT_EQ(client.ended.size(), 2);
  for (const std::size_t i : {0, 1}) {
    const Error& error = client.error(i);
    EXPECT_EQ(error.may_have_run(), std::string(error.what()).starts_with("the call to 'read'"));
  }
}

TEST_F(Sessions, RejectProtocolViolations) {
  constexpr auto kRequest = FrameKind::kRequest;
  const std::vector<std::pair<FrameHeader, std::string>> cases{
      {{.kind = kRequest, .sequence = 1, .call = 2}, "frame 1 came in place of 2"},
      {{.kind = kRequest, .sequence = 3, .call = 2}, "frame 3 came in place of 2"},
      {{.kind = FrameKind::kAck, .sequence = 2}, "frame 2 came in place of 0"},
      {{.kind = FrameKind::kAck, .ack = 1}, "acknowledgement 1 is outside 0 to 0"},
      {{.kind = kRequest, .sequence = 2, .call = 1}, "call 1 came twice"},
      {{.kind = FrameKind::kReply, .sequence = 2, .call = 1}, "not in flight"},
      {{.kind = kRequest, .schema_slot = 3, .sequence = 2, .call = 2}, "slot 3 is empty"},
      {{.kind = kRequest, .schema_slot = 256, .sequence = 2, .call = 2}, "into slot 256"}};
  for (const auto& [header, complaint] : cases) {
    open();
    to_server({{.kind = kRequest, .sequence = 1, .call = 1}, "f", {}, {}});
    EXPECT_CONTAINS(objection(header), complaint);
  }
  open();
  to_server({{.kind = kRequest, .sequence = 1, .call = 1}, "f", {}, {}});
  EXPECT_CONTAINS(objection({.kind = kRequest, .sequence = 2, .call = 2}, noise(3000)),
                  "without credit");
}

TEST_F(Sessions, EndEveryCallOnceUnderARandomSchedule) {
  std::minstd_rand random(7);  // NOLINT(bugprone-random-generator-seed): failures must repeat.
  std::size_t begun = 0;
  std::size_t answered = 0;
  for (int step = 0; step < 20'000; ++step, now += 1ms) {
    if (!client.session.is_open() && random() % 20 == 0) open({.max_queued_bytes = 3000});
    const unsigned action = random() % 1000;
    if (action < 300) {
      const std::string function = std::to_string(random() % 3 == 0 ? random() % 100 : 0);
      begun += call(function, std::string(random() % 900, 'x'), now + 1ms * (random() % 80)) != 0;
    } else if (action < 550 && !client.sent.empty()) {
      to_server(client.next());
    } else if (action < 750 && !server.sent.empty()) {
      to_client(server.next());
    } else if (action < 900 && answered < served.size()) {
      reply(answered++);
    } else if (action < 950) {
      client.session.cancel(begun - random() % 5, client.ended);
    } else if (action < 998) {
      client.session.expire(now, {}, client.ended);
    } else {
      for (Side* side : {&client, &server}) {
        side->session.lose("cut", side->ended);
        side->sent.clear();
      }
    }
  }
  if (!client.session.is_open()) open();
  for (deliver(); answered < served.size(); deliver()) reply(answered++);
  EXPECT_GT(served.size(), 500);
  EXPECT_EQ(client.ended.size(), begun);
  EXPECT_EQ(client.session.outgoing_calls(), 0);
}

}  // namespace
}  // namespace oxcart::rpc
