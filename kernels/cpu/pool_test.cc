#include <gtest/gtest.h>

#include <array>
#include <random>
#include <string>

#include "absl/strings/substitute.h"
#include "kernels/cpu/testing.h"
#include "kernels/simd/testing.h"

namespace halfpipe {
namespace {

using enum DType;

HP_TEST_ON_EVERY_TARGET(CpuPooling);

TEST_P(CpuPooling, MatchesTheInterpreterForRandomWindows) {
  std::minstd_rand random(1);
  const auto upto = [&](int64_t most) -> int64_t { return 1 + random() % (1 + random() % most); };
  // Many small planes, planes of several blocks, and rows of several blocks.
  const std::array<Shape, 3> largest = {Shape{3, 90, 9, 9}, {1, 2, 160, 90}, {1, 2, 5, 7000}};
  for (int round = 0; round < 45; ++round) {
    Shape shape = largest[round % 3];
    for (int64_t& size : shape) size += 1 - upto(size);
    std::array<std::array<int64_t, 3>, 2> window;
    for (const int axis : {0, 1}) {
      const int64_t size = upto(std::min<int64_t>(shape[2 + axis], round % 5 == 0 ? 40 : 5));
      window[axis] = {size, upto(round % 7 == 0 ? 40 : 4), upto(size / 2 + 1) - 1};
    }
    const bool channels_last = round % 4 == 0;
    if (channels_last) shape = {shape[0], shape[2], shape[3], shape[1]};
    const DType dtype = std::array{kF16, kBf16, kF32}[random() % 3];
    ExpectAsInterpreted(
        absl::Substitute("f32($0_pool($1, [$2, $3], [$4, $5], [$6, $7]))",
                         round % 2 == 0 ? "max" : "avg",
                         channels_last ? "transpose(x, [0, 3, 1, 2])" : "x", window[0][0],
                         window[1][0], window[0][1], window[1][1], window[0][2], window[1][2]),
        {{"x", RandomIntegers({dtype, shape}, round, 100)}});
  }
}

TEST(Cpu, PoolsAPlaneToTheSameBitsInAnyLayoutAndCompany) {
  const Tensor x = RandomReals({kF32, {2, 40, 30, 70}}, 1);
  const NamedTensors inputs = {{"x", x}, {"t", Compute("transpose(x, [0, 2, 3, 1])", {{"x", x}})}};
  const Tensor all = Compute("avg_pool(x, 5, 2, 2)", inputs, 3);
  EXPECT_EQ(FirstDifference(Compute("avg_pool(transpose(t, [0, 3, 1, 2]), 5, 2, 2)", inputs), all),
            "");
  EXPECT_EQ(FirstDifference(Compute("avg_pool(x[:1, 7:8], 5, 2, 2)", inputs, 1),
                            all.Slice(7 * 15 * 35, {1, 1, 15, 35})),
            "");
}

}  // namespace
}  // namespace halfpipe
