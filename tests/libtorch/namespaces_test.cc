// A program may use both namespaces, and still mean torch's types by their plain names.

#include <ATen/core/Tensor.h>
#include <gtest/gtest.h>

#include "oxcart/oxcart.h"

namespace {

TEST(Namespaces, TorchsPlainNamesAreNotAmbiguous) {
  using namespace at;      // NOLINT(google-build-using-namespace)
  using namespace oxcart;  // NOLINT(google-build-using-namespace)
  Peer peer({.name = "peer"});
  peer.define("describe",
              [](Device device, ScalarType type) { return device.str() + " " + toString(type); });
  const SmallVector<Scalar, 1> fills{1.5};
  const BatcherOptions options{.pad = {{"x", {.value = fills[0]}}}, .device = DeviceType::CPU};
  const Device device = options.device;
  const Tensor tensor = peer.allocate("peer", IntArrayRef{2}, kHalf);
  EXPECT_EQ(peer.call<std::string>("peer", "describe", device, tensor.scalar_type()), "cpu Half");
}

}  // namespace
