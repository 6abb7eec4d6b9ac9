// Defining and calling with C++ types.

#include <map>
#include <memory>
#include <thread>
#include <tuple>

#include "../batching/trees.h"
#include "typed_peers.h"

namespace oxcart::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::StrEq;
using testing::ThrowsMessage;

using TypedCalls = TwoPeers;

int add(int a, std::optional<int> b) { return a + b.value_or(10); }

TEST_F(TypedCalls, ArgumentsGoByPositionOrNameAndOptionalOnesMayBeLeftOut) {
  server.define("add", add, {.names = {"a", "b"}});
  EXPECT_EQ(client.call<int>("server", "add", 1, 2), 3);
  EXPECT_EQ(client.call<int>("server", "add", 1), 11);
  EXPECT_EQ(client.call<int>("server", "add", keyword("b", 5), 1), 6);
  EXPECT_EQ(client.remote("serv*").call<double>("add", keyword("a", 1), keyword("b", 1)), 2.0);
  EXPECT_EQ(from_tree<int>(client.submit("server", "add", 1, std::nullopt).result()), 11);
}

TEST_F(TypedCalls, AHandlerMayHoldStateThatOnlyMoves) {
  server.define("count", [count = std::make_unique<int>(0)](const Context& context) mutable {
    return std::pair(context.callers.at(0), ++*count);
  });
  client.call<void>("server", "count");
  EXPECT_EQ((client.call<std::pair<std::string, int>>("server", "count")),
            std::pair(std::string("client"), 2));
}

TEST_F(TypedCalls, ArgumentsThatDoNotSuitAreNamed) {
  server.define("add", add, {.names = {"a", "b"}});
  server.define("unnamed", add);
  const auto refusal = [this](const char* function, const auto&... arguments) -> std::string {
    const Error error = failure_of(client.submit("server", function, arguments...));
    EXPECT_EQ(error.type_name(), "TypeError");
    return error.what();
  };
  EXPECT_EQ(refusal("add", 1, "x"), "add() argument 'b' must be an int, not 'x'");
  EXPECT_EQ(refusal("unnamed", 1, "x"), "unnamed() argument 'arg1' must be an int, not 'x'");
  EXPECT_EQ(refusal("add"), "add() is missing the argument 'a'");
  EXPECT_EQ(refusal("add", 1, 2, 3), "add() takes 2 arguments but 3 were given");
  EXPECT_EQ(refusal("add", 1, keyword("a", 2)), "add() got multiple values for argument 'a'");
  EXPECT_EQ(refusal("add", 1, keyword("c", 2)), "add() got an unexpected keyword argument 'c'");
  EXPECT_THAT([this] { client.call<std::string>("server", "add", 1); },
              ThrowsMessage<EncodeError>(StrEq("'result' must be a str, not 11")));
}

TEST_F(TypedCalls, NamesMustSuitTheHandler) {
  for (const auto& names : std::vector<std::vector<std::string>>{{"a"}, {"a", "a"}, {"a", ""}}) {
    EXPECT_THROW(server.define("add", add, {.names = names}), std::invalid_argument);
  }
}

TEST_F(TypedCalls, WhatAHandlerThrowsReachesItsCaller) {
  server.define("throws", []() -> int { throw std::out_of_range("too far"); });
  server.define("replies", [](const Reply<int>&) { throw std::out_of_range("too far"); });
  for (const char* function : {"throws", "replies"}) {
    const Error error = failure_of(client.submit("server", function));
    EXPECT_EQ(error.kind(), ErrorKind::kRemote);
    EXPECT_EQ(error.type_name(), "std::out_of_range");
    EXPECT_STREQ(error.what(), "too far");
  }
}

TEST_F(TypedCalls, AReplyMayComeLaterFromAnyThreadAndTheFirstCounts) {
  define_later();
  const auto future = client.submit<int>("server", "later");
  const Reply<int> reply = replies.take();
  EXPECT_THAT([&] { future.result(1ms); }, ThrowsMessage<Error>(HasSubstr("the call goes on")));
  EXPECT_TRUE(reply.wanted());
  std::thread([reply] { reply(1); }).join();
  reply(2);
  reply.fail(std::runtime_error("too late"));
  EXPECT_EQ(future.result(std::chrono::hours::max()), 1);
  EXPECT_FALSE(reply.wanted());
  EXPECT_THAT(reply.context().callers, ElementsAre("client"));
}

TEST_F(TypedCalls, AReplyThatFailsOrIsDroppedEndsItsCall) {
  define_later();
  const auto failed = client.submit<int>("server", "later");
  replies.take().fail(std::runtime_error("no"));
  EXPECT_STREQ(failure_of(failed).what(), "no");
  const auto dropped = client.submit<int>("server", "later");
  replies.take();
  EXPECT_THAT(failure_of(dropped).what(), HasSubstr("without an answer"));
}

TEST_F(TypedCalls, ACallEndsByItsOwnDeadlineOrWhenCancelled) {
  define_later();
  const auto cancelled = client.submit<int>("server", "later");
  const Reply<int> reply = replies.take();
  EXPECT_TRUE(cancelled.cancel());
  sync();
  EXPECT_FALSE(reply.wanted());
  const auto late = client.remote("server", {.timeout = 1ms}).submit("later");
  EXPECT_EQ(failure_of(late).kind(), ErrorKind::kTimeout);
}

TEST_F(TypedCalls, ArraysAreArgumentsResultsAndFields) {
  struct Step {
    Array frame;
    std::optional<Array> mask{};
    OXCART_FIELDS(frame, mask)
  };
  server.define("negate", [](Step step) {
    for (float& element : step.frame.elements<float>()) element = -element;
    return step;
  });
  for (const std::int64_t width : {2, 1 << 16}) {
    const Array frame = counting_array<float>({2, width});
    const auto step = client.call<Step>("server", "negate", Step{frame});
    EXPECT_EQ(step.frame.sizes, frame.sizes);
    EXPECT_EQ(step.frame.elements<float>().back(), -frame.elements<float>().back());
    EXPECT_FALSE(step.mask);
  }
  EXPECT_STREQ(failure_of(client.submit("server", "negate", Step{counting_array({1})})).what(),
               "this array holds int64, not float32");
}

TEST_F(TypedCalls, ABatchTakesItsRulesFromTheParametersTypes) {
  using Result = std::tuple<std::vector<int>, std::string, int>;
  server.define("f",
                [](const Context& context, const PaddedArray& tokens, Each<std::string> id,
                   std::optional<int> scale) {
                  EXPECT_THAT(context.rows_per_call, ElementsAre(1, 1));
                  Array scaled = tokens.data.clone();
                  for (auto& token : scaled.elements<std::int64_t>()) token *= scale.value_or(2);
                  return std::tuple(tokens.like(scaled), std::move(id), tokens.data.sizes[1]);
                },
                {.names = {"tokens", "id", "scale"}, .batch = Batching{2, Duration::max()}});
  const auto first = client.submit<Result>("server", "f", counting_array({3}), "a");
  const auto second =
      client.submit<Result>("server", "f", keyword("id", "b"), keyword("tokens", std::vector{7}));
  EXPECT_EQ(first.result(), Result({0, 2, 4}, "a", 3));
  EXPECT_EQ(second.result(), Result({14}, "b", 3));
}

TEST_F(TypedCalls, ListsAndNumbersForAnArrayAreBatchedAsArrays) {
  const auto scale_rows = [](Array x, const Array& y) {
    const std::span<std::int64_t> elements = x.elements<std::int64_t>();
    for (std::size_t i = 0; i < elements.size(); ++i) {
      elements[i] *= y.elements<std::int64_t>()[i / x.sizes[1]];
    }
    return x;
  };
  server.define("f", scale_rows, {.names = {"x", "y"}, .batch = Batching{2, Duration::max()}});
  const auto first = client.submit<std::vector<int>>("server", "f", std::vector{7, 8}, 2);
  const auto second = client.submit<std::vector<int>>("server", "f", counting_array({2}), 3);
  EXPECT_THAT(first.result(), ElementsAre(14, 16));
  EXPECT_THAT(second.result(), ElementsAre(0, 3));
  EXPECT_STREQ(failure_of(client.submit("server", "f", "x", 1)).what(),
               "f() argument 'x' must be a tensor, not 'x'");

  server.define("nested", [](const std::tuple<Array>& x) { return x; }, {.batch = Batching{2}});
  EXPECT_THAT(failure_of(client.submit("server", "nested", std::tuple(std::vector{7}))).what(),
              HasSubstr("'arg0.0' must be a tensor or an array, to be batched"));
}

TEST_F(TypedCalls, AHandlersOwnFailuresKeepTheirTypes) {
  server.define("caught", [](const Reply<int>& reply) {
    const std::out_of_range thrown("too far");
    reply.fail(static_cast<const std::exception&>(thrown));
  });
  const Error caught = failure_of(client.submit("server", "caught"));
  EXPECT_EQ(caught.type_name(), "std::out_of_range");
  EXPECT_STREQ(caught.what(), "too far");

  server.define("converts", [] { return from_tree<int>(to_tree("x")); });
  const Error converting = failure_of(client.submit("server", "converts"));
  EXPECT_EQ(converting.kind(), ErrorKind::kRemote);
  EXPECT_EQ(converting.type_name(), "oxcart::EncodeError");
}

TEST_F(TypedCalls, OneCallOfABatchMayFailAlone) {
  server.define("f",
                [](const Each<int>& numbers) {
                  Each<std::variant<int, Failure>> results(numbers.begin(), numbers.end());
                  results[0] = Failure{"ValueError", "the first", {}};
                  return results;
                },
                {.batch = Batching{2, Duration::max()}});
  const auto first = client.submit<int>("server", "f", 1);
  EXPECT_EQ(client.call<int>("server", "f", 2), 2);
  EXPECT_STREQ(failure_of(first).what(), "the first");
}

}  // namespace
}  // namespace oxcart::test
