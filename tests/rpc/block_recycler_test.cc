#include "os/block_recycler.h"

#include <gtest/gtest.h>

namespace oxcart::rpc {
namespace {

constexpr std::size_t kSize = 8 << 20;

TEST(BlockRecycler, ReusesABlockOnlyOnceItIsLetGo) {
  auto recycler = std::make_shared<BlockRecycler>();
  Block first = recycler->allocate(kSize);
  const char* const place = first.data.get();
  *first.data = 'a';
  const Block second = recycler->allocate(kSize);
  EXPECT_NE(second.data.get(), place);

  first = {};
  const Block third = recycler->allocate(kSize);
  EXPECT_EQ(third.data.get(), place);
  recycler.reset();
  EXPECT_EQ(*third.data, 'a');
}

}  // namespace
}  // namespace oxcart::rpc
