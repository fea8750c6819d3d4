// Scatters that are large enough for several rounds, owners and sets of accumulators.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/testing.h"
#include "kernels/simd/testing.h"

namespace halfpipe {
namespace {

using enum DType;

struct ScatterSizes {
  int64_t height;
  int64_t width;
  int64_t count;
};

// Low rows are far more common than high ones.
Tensor PowerLawIds(const ScatterSizes& sizes) {
  std::minstd_rand random(sizes.count);
  Tensor ids = Tensor::Allocate({kI64, {sizes.count}}).value();
  for (int64_t& id : ids.mutable_view<int64_t>()) {
    id = static_cast<int64_t>(random() % sizes.height) >> random() % 12;
    if (random() % 8 == 0) id -= sizes.height;
  }
  return ids;
}

TEST(CpuScatter, LargeOnesMatchTheInterpreter) {
  for (const ScatterSizes sizes : {ScatterSizes{100, 1, 500'000},
                                   {300'000, 1, 250'000},
                                   {150'000, 2, 3000},
                                   {300, 40, 12'000},
                                   {3, 2100, 300}}) {
    SCOPED_TRACE(absl::StrCat(sizes.count, " x ", sizes.width, " into ", sizes.height));
    const NamedTensors inputs = {{"t", RandomIntegers({kF32, {sizes.height, sizes.width}}, 1)},
                                 {"ids", PowerLawIds(sizes)},
                                 {"u", RandomIntegers({kF16, {sizes.count, sizes.width}}, 2)}};
    for (const char* text : {"scatter(t, ids, u)", "scatter_add(t, ids, u)",
                             "scatter_add(t, ids, 0.5)", "scatter_add(i32(t), ids, i32(u))"}) {
      ExpectAsInterpreted(text, inputs);
    }
  }
}

TEST(CpuScatter, SumsHaveTheSameBitsOnAnyNumberOfThreads) {
  for (const ScatterSizes sizes : {ScatterSizes{200'000, 1, 300'000}, {600'000, 16, 30'000}}) {
    const NamedTensors inputs = {{"ids", PowerLawIds(sizes)},
                                 {"u", RandomReals({kF32, {sizes.count, sizes.width}}, 2)}};
    const std::string text =
        absl::StrCat("scatter_add(f32(zeros([", sizes.height, ", ", sizes.width, "])), ids, u)");
    EXPECT_EQ(FirstDifference(Compute(text, inputs, 1), Compute(text, inputs, 5)), "");
  }
}

TEST(CpuScatter, AConstantSumsAsATensorOfItDoes) {
  const NamedTensors inputs = {{"ids", PowerLawIds({50, 1, 200'000})}};
  EXPECT_EQ(
      FirstDifference(Compute("scatter_add(f32(zeros([50])), ids, 0.1)", inputs),
                      Compute("scatter_add(f32(zeros([50])), ids, f32(ids) * 0 + 0.1)", inputs)),
      "");
}

TEST(CpuScatter, CountsPastTheLastIntegerOfAFloat) {
  EXPECT_EQ(Compute("scatter_add(f32([0]), u8(zeros([20000000])), 1)").ValueAt(0), 20'000'000);
}

HP_TEST_ON_EVERY_TARGET(CpuScatters);

TEST_P(CpuScatters, SumRowsOfEveryFloatType) {
  for (const DType dtype : {kF16, kBf16, kF32}) {
    for (const int64_t width : {5, 16, 37, 128}) {
      ExpectAsInterpreted("scatter_add(t, ids, u)",
                          {{"t", RandomIntegers({dtype, {20, width}}, 1)},
                           {"ids", PowerLawIds({20, width, 700})},
                           {"u", RandomIntegers({dtype, {700, width}}, 2)}});
    }
  }
}

}  // namespace
}  // namespace halfpipe
