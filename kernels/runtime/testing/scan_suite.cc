// The part of DeviceSuite that scans, and that draws random numbers.
#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe {
namespace {

using enum DType;

Tensor ResultOn(Device& device, const std::string& expression, const NamedTensors& inputs = {}) {
  return RunProgram(device, expression, inputs).value().at("result");
}

}  // namespace

TEST_P(DeviceSuite, ScansAlongEveryAxis) {
  for (const Shape& shape : {Shape{3, 2, 5}, {2, 37, 19}, {131, 1, 3}, {1, 300, 9}}) {
    const NamedTensors inputs = {{"x", RandomIntegers({kF16, shape}, 1, 100)},
                                 {"n", RandomIntegers({kI32, shape}, 2, 1000)}};
    for (const int axis : {0, 1, 2}) {
      const std::string along = absl::StrCat(", axis=", axis, ")\n");
      ExpectAsInterpreted(
          absl::StrCat("a = cumsum(x", along, "b = cumsum(n", along, "c = cumprod(n * 2 + 1", along,
                       "d = cumprod(where(x > 0, f32(-2), 0.5)", along, "return a, b, c, d"),
          inputs);
    }
  }
}

TEST_P(DeviceSuite, ScansViewsAndComputedElements) {
  const NamedTensors inputs = {{"x", RandomIntegers({kBf16, {4, 21, 70}}, 1, 100)},
                               {"ids", RandomIntegers({kI32, {6}}, 2)}};
  for (const char* text :
       {"cumsum(x.mT, axis=2)", "cumsum(x.mT, axis=1)", "cumsum(x[:, ::-2, 3:], axis=1)",
        "cumsum(x[::-1, :5, :3], axis=2)", "cumsum(x[ids] > 0, axis=2)", "cumsum(x[0] * x[1, 0])",
        "cumsum(x[:, :1] + zeros([21, 70]), axis=1)", "cumsum(concat([x[0], x[1, :3]]), axis=0)"}) {
    ExpectAsInterpreted(text, inputs);
  }
}

TEST_P(DeviceSuite, ScansLongRows) {
  const NamedTensors inputs = {{"x", RandomIntegers({kF32, {17001, 2}}, 1, 100)}};
  for (const char* text : {"cumsum(x)", "cumsum(x, axis=0)", "cumsum(i64(x[:, 0]) * 2**50)"}) {
    ExpectAsInterpreted(text, inputs);
  }
}

TEST_P(DeviceSuite, ScansARowToTheSameBitsInAnyLayoutAndCompany) {
  // The large first element cancels at the end, and leaves the rounding errors in sight.
  constexpr int64_t kLength = 8400;
  Tensor x = RandomReals({kF32, {3, kLength}}, 1);
  for (const int64_t position : {0, 2, 20, 150, 8300}) {
    x.mutable_view<float>()[kLength + position] = 0x1p40F;
    x.mutable_view<float>()[kLength + position * 21 / 20 % 8390 + 1] = -0x1p40F;
  }
  const NamedTensors inputs = {{"x", x}, {"t", ResultOn(device(), "x.T", {{"x", x}})}};
  const Tensor rows = ResultOn(device(), "cumsum(x, axis=1)", inputs);
  EXPECT_EQ(FirstDifference(ResultOn(device(), "cumsum(t, axis=0).T", inputs), rows), "");
  for (const int64_t length : {int64_t{4}, int64_t{30}, int64_t{200}, kLength}) {
    const Tensor prefix = ResultOn(device(), absl::StrCat("cumsum(x[1, :", length, "])"), inputs);
    EXPECT_EQ(FirstDifference(prefix, rows.Slice(kLength, {length})), "") << length;
  }
}

TEST_P(DeviceSuite, RunningSumsStayAtAZeroAndNeverFall) {
  // Half the elements are 0. Each row cancels its first, which leaves the errors of f64 in sight.
  Tensor x = RandomReals({kF32, {50, 260}}, 1);
  const std::span<float> elements = x.mutable_view<float>();
  for (float& element : elements) element = std::max(element, 0.0F);
  for (size_t first = 0; first < elements.size(); first += 260) {
    elements[first] = -0x1p50F;
    elements[first + first / 260 * 5 + 1] = 0x1p50F;
  }
  const Tensor sums = ResultOn(device(), "cumsum(x, axis=1)", {{"x", x}});
  for (int64_t i = 1; i < x.elements(); ++i) {
    if (i % 260 == 0) continue;
    ASSERT_GE(sums.ValueAt(i), sums.ValueAt(i - 1)) << i;
    if (elements[i] != 0) continue;
    ASSERT_EQ(sums.ValueAt(i), sums.ValueAt(i - 1)) << i;
  }
}

TEST_P(DeviceSuite, ScansOverflowOnlyWhereASequentialLoopDoes) {
  for (const char* text : {
           "cumsum(f32([-0.0, -0.0, 1, inf, 1, 2, 3, 4, 5, 6, -inf, 7]))",
           "cumsum(f32([-2.0**127, 0, 2.0**127, 2.0**127, -2.0**127, nan, 1]))",
           "cumsum(concat([f32([2**24]), ones([300])]))",
           "cumprod(f32(arange(9000)))",
           "cumprod(concat([f32([-inf]), ones([9000]) / 1024]))",
           "cumprod(concat([ones([32]) * 2**-30, ones([64]) * 2**30]))",
       }) {
    ExpectAsInterpreted(text, {});
  }
}

TEST_P(DeviceSuite, DrawsTheSameUniformBitsEverywhere) {
  const Tensor draws = ResultOn(device(), "uniform([3, 333], 7) * 2**24");
  const std::vector<double> some = {draws.ValueAt(0), draws.ValueAt(1), draws.ValueAt(998)};
  EXPECT_EQ(some, (std::vector<double>{12104898, 10900229, 3232854}));
  ExpectAsInterpreted("uniform([5, 41], seed).T",
                      {{"seed", Tensor::FromValues({kI64, {}}, std::vector{-0x1p40}).value()}});
}

}  // namespace halfpipe
