// libtorch carries a libuv and an fmt of its own. A program that uses both libraries gets ours.

#include <ATen/ops/ones.h>
#include <dlfcn.h>
#include <fmt/format.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <oxcart/rpc/build_info.h>

#include <filesystem>
#include <string>

namespace oxcart {
namespace {

using testing::StartsWith;

std::string file_name(const std::string& path) { return std::filesystem::path(path).filename(); }

TEST(Linking, LibuvIsNotTorchs) {
  ASSERT_EQ(at::ones({3}).numel(), 3);  // Keeps libtorch_cpu among this program's libraries.
  EXPECT_THAT(file_name(rpc::libuv_path()), StartsWith("libuv.so"));
}

// With torch's fmt headers this would not link to libfmt, or would not use it.
TEST(Linking, FmtIsNotTorchs) {
  Dl_info info{};
  ASSERT_NE(dladdr(reinterpret_cast<void*>(&fmt::vsystem_error), &info), 0);
  EXPECT_THAT(file_name(info.dli_fname), StartsWith("libfmt.so"));
}

}  // namespace
}  // namespace oxcart
