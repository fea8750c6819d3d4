#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "kernels/cpu/testing.h"
#include "kernels/simd/testing.h"

namespace halfpipe {
namespace {

using enum DType;

HP_TEST_ON_EVERY_TARGET(CpuReductions);

TEST_P(CpuReductions, HaveTheSameBitsInAnyLayoutAndCompany) {
  for (const int64_t length : {5, 700, 4127, 8195, 8198, 8263}) {
    SCOPED_TRACE(length);
    const Tensor x = RandomReals({kF32, {130, length}}, 1);
    const Tensor sums = Compute("sum(x * 3, axis=1)", {{"x", x}});
    const Tensor turned = Compute("x.T", {{"x", x}});
    EXPECT_EQ(FirstDifference(Compute("sum(x * 3, axis=0)", {{"x", turned}}, 3), sums), "");
    EXPECT_EQ(FirstDifference(Compute("sum(x[7] * 3)", {{"x", x}}, 1), sums.Slice(7, {})), "");
  }
}

TEST(Cpu, ReducesDownColumnsAsAlongRows) {
  for (const Shape& shape : {Shape{2, 515, 1100}, Shape{1, 8300, 129}}) {
    const Tensor x = RandomReals({kF16, shape}, 1);
    const NamedTensors inputs = {{"x", x}, {"t", Compute("x.mT", {{"x", x}})}};
    for (const char* pattern : {"softmax($0, axis=$1)",
                                "min($0, axis=$1, keepdims=True) * max($0, axis=$1, keepdims=True)",
                                "$0 - mean($0 * $0, axis=$1, keepdims=True)"}) {
      const std::string along = absl::StrCat("(", absl::Substitute(pattern, "t", 2), ").mT");
      EXPECT_EQ(FirstDifference(Compute(absl::Substitute(pattern, "x", 1), inputs, 3),
                                Compute(along, inputs)),
                "")
          << pattern << " on " << x.type().ToString();
    }
  }
}

TEST(Cpu, GivesTheSameNanInAnyLayout) {
  Tensor x = RandomReals({kF32, {4096, 128}}, 1);
  x.mutable_view<float>()[5 * 128 + 2] = NAN;
  const Tensor wide = Compute("max(x, axis=0)", {{"x", x}});
  const Tensor narrow = Compute("max(x[:, :8], axis=0)", {{"x", x}});
  EXPECT_TRUE(std::isnan(wide.ValueAt(2)));
  EXPECT_EQ(std::memcmp(wide.data(), narrow.data(), narrow.bytes()), 0);
}

TEST_P(CpuReductions, GoDownColumnsOfAnyShapeAsAlongRows) {
  std::minstd_rand random(1);
  for (const int64_t length : {2, 4, 5, 8, 15, 16, 31, 33, 64, 71, 127, 128, 200, 8193, 9220}) {
    const int64_t across = length > 200 ? 2 + random() % 20 : 512 / length + random() % 300 + 1;
    const DType dtype = std::array{kF16, kBf16, kF32}[random() % 3];
    const Tensor x = RandomReals({dtype, {1 + length % 3, length, across}}, length);
    const NamedTensors inputs = {{"x", x}, {"t", Compute("x.mT", {{"x", x}})}};
    for (const char* pattern : {"f32(sum($0, axis=$1))", "max($0, axis=$1) - min($0 * 3, axis=$1)",
                                "sum($0 > 0, axis=$1) + max(i32($0 * 99), axis=$1)",
                                "sum(log_softmax($0, axis=$1) * $0, axis=$1)"}) {
      EXPECT_EQ(FirstDifference(Compute(absl::Substitute(pattern, "x", 1), inputs, 3),
                                Compute(absl::Substitute(pattern, "t", 2), inputs)),
                "")
          << pattern << " on " << x.type().ToString();
    }
  }
}

TEST(Cpu, ReducesGatheredRowsAndSeveralAxesDownColumns) {
  const NamedTensors inputs = {{"t", RandomIntegers({kF16, {50, 96}}, 1)},
                               {"ids", RandomIntegers({kI32, {7, 300}}, 2, 49)},
                               {"x", RandomIntegers({kF32, {9, 4, 11, 70}}, 3)}};
  for (const char* expression :
       {"sum(t[ids[:, :20]], axis=1)", "f32(sum(t[ids], axis=1))", "max(t[i64(ids)], axis=1)",
        "f32(sum(t[ids] * ids[..., None], axis=1))", "sum(x, axis=[0, 2])",
        "x - max(x[..., ::-1], axis=[0, 2], keepdims=True)", "min(x[..., ::2], axis=[1, 2])",
        "f32(sum(concat([t, t[:30] * 2]), axis=0))"}) {
    ExpectAsInterpreted(expression, inputs);
  }
  const auto beyond = RunProgram(*MakeCpuDevice(1), "y = sum(t[:49][ids], axis=1)", inputs);
  EXPECT_THAT(std::string(beyond.status().message()), testing::HasSubstr("49"));
}

}  // namespace
}  // namespace halfpipe
