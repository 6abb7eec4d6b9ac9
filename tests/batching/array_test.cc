// What a program does with an Array of its own.

#include "oxcart/tree/array.h"
#include "oxcart/base/function_ref.h"

#include <array>
#include <complex>
#include <list>
#include <span>

#include "oxcart/tree/dlpack.h"
#include "trees.h"

namespace oxcart::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

std::string mistake(FunctionRef<void()> action) { return thrown<std::invalid_argument>(action); }

TEST(Array, IsACopyOfAnyRange) {
  std::vector<float> values{1, 2, 3, 4};
  const Array matrix = Array::of(values, {2, 2});
  const Array part = Array::of(std::span(values.data() + 1, 2));
  values.assign(4, 0);
  EXPECT_EQ(describe(Leaf(matrix)), "float32 of shape (2, 2)");
  EXPECT_THAT(matrix.to_vector<float>(), ElementsAre(1, 2, 3, 4));
  EXPECT_THAT(part.to_vector<float>(), ElementsAre(2, 3));
  EXPECT_THAT(Array::of(std::vector{true, false}).to_vector<bool>(), ElementsAre(true, false));
  EXPECT_EQ(describe(Leaf(Array::of(std::list<std::uint16_t>()))), "uint16 of shape (0,)");
  EXPECT_EQ(describe(Leaf(Array::of({7LL}, {}))), "int64 of shape ()");
  EXPECT_TRUE(Array::of({std::complex<float>()}).holds<std::complex<float>>());
}

TEST(Array, SharesItsElementsWithItsCopies) {
  Array zeros = Array::zeros<std::int8_t>({3});
  const Array copy = zeros;
  const Array clone = zeros.clone();
  zeros.elements<std::int8_t>()[1] = -1;
  EXPECT_THAT(copy.to_vector<std::int8_t>(), ElementsAre(0, -1, 0));
  EXPECT_THAT(clone.to_vector<std::int8_t>(), ElementsAre(0, 0, 0));
}

TEST(Array, RefusesAShapeThatTheValuesDoNotFill) {
  EXPECT_EQ(mistake([] { Array::of({1, 2, 3}, {2, 2}); }),
            "an array of shape (2, 2) has 4 elements, not 3");
  EXPECT_EQ(mistake([] { Array::of({1}, {-1, -1}); }), "no array can have the shape (-1, -1)");
  EXPECT_THAT(mistake([] { Array::zeros<float>({INT64_MAX, 2}); }), HasSubstr("no array can"));
  EXPECT_THAT(mistake([] { Array::zeros({1}, ElementType::kUndefined); }), HasSubstr("no dense"));
}

TEST(Array, GivesItsElementsOnlyAsWhatAndWhereTheyAre) {
  Array array = counting_array({2, 2});
  EXPECT_EQ(mistake([&] { array.elements<float>(); }), "this array holds int64, not float32");
  EXPECT_EQ(mistake([&] { array.to_vector<std::uint64_t>(); }),
            "this array holds int64, not uint64");
  EXPECT_EQ(mistake([] { Array().to_vector<float>(); }), "this array holds nothing, not float32");
  array = transposed(array);
  EXPECT_THAT(mistake([&] { array.elements<std::int64_t>(); }), HasSubstr("not contiguous"));
  array.device = "cuda:1";
  EXPECT_THAT(mistake([&] { array.elements<std::int64_t>(); }), HasSubstr("is on cuda:1"));
}

TEST(ArrayDevice, IsNamedAsTorchNamesIt) {
  for (const char* name : {"cpu", "cuda", "cuda:0", "cuda:127"})
    EXPECT_EQ(ArrayDevice(name).str(), name);
  for (const char* name : {"", "mps", "cuda:", "cuda:-1", "cuda:128", "cuda:1x"}) {
    EXPECT_THAT(mistake([name] { ArrayDevice{name}; }), HasSubstr("must be the CPU or a CUDA GPU"));
  }
}

// A host's own declarations, as in a dlpack.h from before managed tensors had a version.
struct HostTensor {
  enum Kind { kHost = 1 };

  void* data;
  struct {
    Kind device_type;
    int device_id;
  } device;
  int ndim;
  struct {
    std::uint8_t code, bits;
    std::uint16_t lanes;
  } dtype;
  std::int64_t* shape;
  std::int64_t* strides;
  std::uint64_t byte_offset;
};

struct HostManagedTensor {
  HostTensor dl_tensor;
  void* manager_ctx;
  void (*deleter)(HostManagedTensor* self);
};

TEST(DLPack, ATensorOfTheHostsIsViewed) {
  std::array<std::int32_t, 5> values{9, 0, 1, 2, 3};
  std::array<std::int64_t, 2> shape{2, 2};
  std::array<std::int64_t, 2> strides{1, 2};
  const HostTensor tensor{values.data(), {HostTensor::kHost, 0}, 2, {0, 32, 1},
                          shape.data(),  strides.data(),         4};
  const Array view = from_dlpack(tensor);
  values[4] = 7;
  EXPECT_THAT(view.to_vector<std::int32_t>(), ElementsAre(0, 2, 1, 7));
}

template <typename Managed>
void expect_memory_to_be_shared_and_released() {
  const Array source = transposed(counting_array({2, 3}));
  Managed* const managed = to_dlpack<Managed>(source);
  EXPECT_THAT(std::vector(managed->dl_tensor.strides, managed->dl_tensor.strides + 2),
              ElementsAre(1, 3));
  Array adopted = from_dlpack(managed);
  EXPECT_EQ(adopted.data, source.data);
  EXPECT_TRUE(same(leaf(adopted), leaf(source)));
  EXPECT_EQ(source.buffer.use_count(), 2);
  adopted = {};
  EXPECT_EQ(source.buffer.use_count(), 1);

  Managed* const odd = to_dlpack<Managed>(source);
  odd->dl_tensor.dtype.lanes = 4;
  EXPECT_THROW(from_dlpack(odd), EncodeError);
  EXPECT_EQ(source.buffer.use_count(), 1);
}

TEST(DLPack, AManagedTensorHoldsItsMemoryUntilItsLastUserGoes) {
  expect_memory_to_be_shared_and_released<HostManagedTensor>();
  expect_memory_to_be_shared_and_released<dlpack::ManagedTensor>();
}

}  // namespace
}  // namespace oxcart::test
