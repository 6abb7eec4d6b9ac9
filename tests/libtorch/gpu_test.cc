// What a program asks of a device. It runs on the first GPU, or on the CPU if there is none.

#include <ATen/Context.h>

#include <utility>
#include <vector>

#include "../runtime/typed_peers.h"
#include "oxcart/batching/padding.h"
#include "tensors.h"

namespace oxcart::test {
namespace {

class OnADevice : public TwoPeers {
 protected:
  const c10::Device device = at::hasCUDA() ? c10::Device(c10::kCUDA, 0) : c10::Device(c10::kCPU);
};

TEST_F(OnADevice, PaddingGivesWhatItGivesOnTheCpu) {
  for (const int count :
       {3, 300}) {  // A table that fits the kernel's parameters, and a larger one.
    std::vector<at::Tensor> on_host;
    std::vector<at::Tensor> items;
    for (int i = 0; i < count; ++i) {
      on_host.push_back(counting({5, i % 9}, i).t());
      items.push_back(on_host.back().to(device));
    }
    const Padded expected = pad(on_host);
    const Padded padded = pad(items);
    ASSERT_EQ(padded.data.device(), device);
    EXPECT_TRUE(padded.data.cpu().equal(expected.data));
    EXPECT_TRUE(padded.mask.cpu().equal(expected.mask));
    EXPECT_TRUE(padded.unpad().back().cpu().equal(on_host.back()));
  }
}

TEST_F(OnADevice, RaggedCallsArriveThereAndReturnToTheCpu) {
  server.define("total",
                [this](const Padded& x) {
                  EXPECT_EQ(x.data.device(), device);
                  return x.data.sum(1);
                },
                {.names = {"x"}, .batch = Batching{8}, .workers = 2, .devices = {device}});
  std::vector<Future<at::Tensor>> futures;
  futures.reserve(100);
  for (int n = 0; n < 100; ++n) {
    futures.push_back(client.submit<at::Tensor>("server", "total", counting({n}).to(device)));
  }
  for (int n = 0; n < 100; ++n) {
    const at::Tensor total = futures[n].result();
    EXPECT_TRUE(total.is_cpu());
    EXPECT_EQ(total.item<int>(), n * (n - 1) / 2);
  }
}

TEST_F(OnADevice, ASessionsStateStaysThere) {
  server.define("add",
                [this](const at::Tensor& total, const at::Tensor& x) {
                  EXPECT_EQ(total.device(), device);
                  return std::pair(total.add(x), total.add(x));
                },
                {.batch = Batching{4}, .devices = {device}, .state = State{counting({3})}});
  const Session session = client.remote("server").open("add");
  session.submit(counting({3}));
  EXPECT_TRUE(session.call<at::Tensor>(counting({3})).equal(counting({3}).mul(3)));
}

}  // namespace
}  // namespace oxcart::test
