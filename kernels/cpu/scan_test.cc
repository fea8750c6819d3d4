#include <gtest/gtest.h>

#include <array>
#include <random>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "kernels/cpu/testing.h"
#include "kernels/simd/testing.h"

namespace halfpipe {
namespace {

using enum DType;

HP_TEST_ON_EVERY_TARGET(CpuScans);

TEST_P(CpuScans, MatchTheInterpreterForRandomShapes) {
  std::minstd_rand random(1);
  for (int round = 0; round < 60; ++round) {
    const int64_t length = round < 20 ? 2 + round : 2 + random() % (1 << (4 + round % 10));
    const int64_t across = round % 3 == 0 ? 1 : 1 + random() % (1 + random() % (20000 / length));
    const int64_t matrices = 1 + random() % (1 + 20000 / length / across);
    const DType dtype = std::array{kF16, kBf16, kF32, kI32, kI64}[random() % 5];
    const Tensor x = RandomIntegers({dtype, {matrices, length, across}}, round, 100);
    SCOPED_TRACE(x.type().ToString());
    ExpectAsInterpreted(round % 4 == 0   ? "cumsum(x[::-1, 1:] * 3 + x[:, :1], axis=1)"
                        : round % 4 == 1 ? "cumprod((x > 0) * 2 - 1 + x * 0, axis=1)"
                                         : "cumsum(x, axis=1)",
                        {{"x", x}});
  }
}

// One row is split, four take one pass, and 520 columns take rounds.
TEST_P(CpuScans, HaveTheSameBitsHoweverTheyAreCut) {
  // Multiples of 2^40 cancel in every fourth sum, which then shows the rounding errors of f64.
  const std::string elements = "(x + f32([1, 2, -3, 0])[arange($0) % 4] * 2**40)";
  const Tensor x = RandomReals({kF32, {500000}}, 1);
  const NamedTensors inputs = {{"x", Compute(absl::Substitute(elements, 500000), {{"x", x}})}};
  const Tensor alone = Compute("cumsum(x)", inputs, 3);
  const Tensor rows = Compute("cumsum(x + zeros([4, 1]), axis=1)", inputs, 1);
  EXPECT_EQ(FirstDifference(rows.Slice(3 * 500000, {500000}), alone), "");
  for (const int columns : {3, 130, 520}) {
    const int64_t length = columns == 3 ? 200000 : 8300;
    const Tensor down = Compute(
        absl::StrCat("cumsum(x[:", length, ", None] + zeros([", columns, "]), axis=0)"), inputs);
    EXPECT_EQ(FirstDifference(Compute("down[:, -1]", {{"down", down}}), alone.Slice(0, {length})),
              "")
        << columns;
  }
}

TEST(Cpu, ScansKeepGrowingPastThePrecisionOfF32) {
  EXPECT_EQ(Compute("cumsum(ones([20000000]))[-1]").ValueAt(0), 2e7);
  EXPECT_EQ(Compute("cumsum(arange(3000000))[-1]").ValueAt(0), 1500000.0 * 2999999);
  // Its products go in rounds.
  EXPECT_EQ(Compute("cumprod(where(arange(4000000) % 100000 == 7, f32(2), 1))[-1]").ValueAt(0),
            0x1p40);
}

}  // namespace
}  // namespace halfpipe
