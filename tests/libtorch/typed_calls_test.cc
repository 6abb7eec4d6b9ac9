// Defining and calling with libtorch's types.

#include <ATen/ops/arange.h>

#include <memory>
#include <tuple>

#include "../runtime/typed_peers.h"
#include "core_only/core_file.h"
#include "oxcart/batching/padding.h"

namespace oxcart::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

using TensorCalls = TwoPeers;

TEST_F(TensorCalls, ABatchTakesItsRulesFromTheParametersTypes) {
  using Result = std::tuple<at::Tensor, std::string, int>;
  server.define("f",
                [](const Context& context, const Padded& tokens, Each<std::string> id,
                   std::optional<int> scale) {
                  EXPECT_THAT(context.rows_per_call, ElementsAre(1, 1));
                  return std::tuple(tokens.like(tokens.data.mul(scale.value_or(2))), std::move(id),
                                    tokens.data.size(1));
                },
                {.names = {"tokens", "id", "scale"}, .batch = Batching{2, Duration::max()}});
  const auto first = client.submit<Result>("server", "f", at::arange(3), "a");
  const auto second =
      client.submit<Result>("server", "f", keyword("id", "b"), keyword("tokens", std::vector{7}));
  const auto [tokens, id, longest] = first.result();
  EXPECT_TRUE(tokens.equal(at::arange(3).mul(2)));
  EXPECT_EQ(id, "a");
  EXPECT_EQ(longest, 3);
  EXPECT_EQ(std::get<0>(second.result()).item<int>(), 14);
  EXPECT_EQ(std::get<1>(second.result()), "b");
}

TEST_F(TensorCalls, ListsAndNumbersForATensorAreBatchedAsTensors) {
  const DefineOptions in_pairs{.names = {"x", "y"}, .batch = Batching{2, Duration::max()}};
  server.define(
      "f", [](const at::Tensor& x, const at::Tensor& y) { return x.mul(y.unsqueeze(1)); },
      in_pairs);
  const auto first = client.submit<std::vector<int>>("server", "f", std::vector{7, 8}, 2);
  const auto second = client.submit<std::vector<int>>("server", "f", at::arange(2), 3);
  EXPECT_THAT(first.result(), ElementsAre(14, 16));
  EXPECT_THAT(second.result(), ElementsAre(0, 3));
  EXPECT_STREQ(failure_of(client.submit("server", "f", "x", 1)).what(),
               "f() argument 'x' must be a tensor, not 'x'");

  server.define("nested", [](const std::tuple<at::Tensor>& x) { return x; },
                {.batch = Batching{2}});
  EXPECT_THAT(failure_of(client.submit("server", "nested", std::tuple(std::vector{7}))).what(),
              HasSubstr("'arg0.0' must be a tensor or an array, to be batched"));
}

TEST_F(TensorCalls, ASessionKeepsTensorsWithTheirRowsOnDim) {
  using Memory = std::tuple<at::Tensor, at::Tensor>;
  const at::Tensor initial = at::arange(6).view({2, 3});
  server.define("f",
                [](const Memory& memory, const at::Tensor& x) {
                  const auto& [hidden, last] = memory;
                  EXPECT_THAT(hidden.sizes(), ElementsAre(2, 2, 3));
                  const at::Tensor next = hidden.mul(10).add(x.view({1, 2, 1}));
                  // The second is a view whose rows are not dense.
                  return std::pair(Memory(next, next.select(2, 2)), last.t());
                },
                {.batch = Batching{2, Duration::max()},
                 .state = State{.initial = Memory(initial, initial.select(1, 2)), .dim = 1}});
  const Session first = client.open("server", "f");
  const Session second = client.open("server", "f");
  using Lasts = std::vector<std::vector<int>>;
  const auto step = [&](int for_first, int for_second) {
    const auto future = first.submit<std::vector<int>>(for_first);
    const auto result = second.call<std::vector<int>>(for_second);
    return Lasts{future.result(), result};
  };
  EXPECT_EQ(step(1, 2), Lasts({{2, 5}, {2, 5}}));
  EXPECT_EQ(step(3, 4), Lasts({{21, 51}, {22, 52}}));
  second.reset();
  EXPECT_EQ(step(0, 0), Lasts({{213, 513}, {2, 5}}));
}

TEST_F(TensorCalls, AnErrorOfTorchsIsARuntimeErrorWithNoBacktrace) {
  server.define("of_torch", [](const Reply<int>& reply) {
    reply.fail(c10::Error("no", std::make_shared<c10::PrecomputedLazyValue<std::string>>("stack")));
  });
  const Error of_torch = failure_of(client.submit("server", "of_torch"));
  EXPECT_EQ(of_torch.type_name(), "RuntimeError");
  EXPECT_STREQ(of_torch.what(), "no");
}

TEST_F(TensorCalls, ArraysAndTensorsStandForEachOther) {
  server.define("double", [](const at::Tensor& x) { return x.mul(2); });
  server.define("third", [](const Array& x) { return x.elements<std::int64_t>()[2]; });
  EXPECT_THAT(client.call<Array>("server", "double", Array::of({1, 2})).to_vector<int>(),
              ElementsAre(2, 4));
  EXPECT_EQ(client.call<int>("server", "third", at::arange(6).slice(0, 0, 6, 2)), 4);
}

TEST_F(TensorCalls, FilesWithAndWithoutLibtorchShareAPeer) {
  using Sizes = std::vector<std::int64_t>;
  define_from_core_file(server);
  EXPECT_THAT(client.call<Sizes>("server", "sizes", at::arange(5)), ElementsAre(5));
  EXPECT_THAT(client.call<Sizes>("server", "sizes", gift_from_core_file(client, "server")),
              ElementsAre(2, 3));
}

}  // namespace
}  // namespace oxcart::test
