#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "kernels/cpu/testing.h"
#include "kernels/simd/processor.h"
#include "kernels/simd/testing.h"

namespace halfpipe {
namespace {

using enum DType;

// Such a result is stored around the caches.
TEST(Cpu, ComputesEveryElementOfAResultBeyondTheCaches) {
  constexpr int64_t kRows = 2111;
  constexpr int64_t kColumns = 3001;
  const Tensor x =
      Compute(absl::Substitute("f32(arange($0)[:, None] * $1 + arange($1))", kRows, kColumns));
  for (const char* expression : {"x + 1", "x + f32(arange(3001) >= 0)"}) {
    const NamedTensors outputs =
        RunProgram(*MakeCpuDevice(2), absl::StrCat("y = ", expression), {{"x", x}}).value();
    float expected = 0;
    const auto is_wrong = [&](float element) { return element != ++expected; };
    EXPECT_EQ(std::ranges::count_if(outputs.at("y").view<float>(), is_wrong), 0) << expression;
    EXPECT_EQ(expected, kRows * kColumns);
  }
}

// Stored, a large result is written around the caches. Its slices are too small for that.
TEST(Cpu, GivesResultsBeyondTheCachesTheBitsOfSmallOnes) {
  constexpr int64_t kRows = 6301;
  const NamedTensors inputs = {{"x", RandomReals({kF16, {kRows, 1001}}, 1)},
                               {"v", RandomReals({kF32, {1001}}, 2)}};
  for (const char* expression :
       {"f32(x) + 1", "x * v", "f32(x)", "softmax(f32(x))", "f32(x[:, :2]) @ (v + f32([[1], [2]]))",
        "concat([x, gelu(x)], axis=1)", "i32(x * 100)"}) {
    SCOPED_TRACE(expression);
    const std::string program = absl::StrCat("y = ", expression);
    const Tensor whole = RunProgram(*MakeCpuDevice(3), program, inputs, Delivery::kKeep)->at("y");
    EXPECT_EQ(FirstDifference(Compute(expression, inputs), whole), "");
    for (const int64_t first : {int64_t{0}, kRows / 2, kRows - 300}) {
      NamedTensors part = inputs;
      part["x"] = inputs.at("x").Slice(first * 1001, {300, 1001});
      const int64_t width = whole.shape()[1];
      EXPECT_EQ(
          FirstDifference(Compute(expression, part), whole.Slice(first * width, {300, width})), "");
    }
  }
}

HP_TEST_ON_EVERY_TARGET(CpuTapes);

// A streamed result takes ordinary stores. Odd sizes leave partial cache lines at every seam.
TEST_P(CpuTapes, StoreAroundTheCachesWhatTheyStream) {
  const int64_t rows = simd::NonTemporalBytes() / 2000 + 3;
  const NamedTensors inputs = {{"t", RandomReals({kF16, {64, 1016}}, 1)},
                               {"ids", RandomIntegers({kI32, {rows}}, 2, 63)}};
  for (const char* expression :
       {"t[ids]", "t[:, 3:][ids]", "exp(t[:, 3:][ids])", "bf16(t[:, 5:][ids] + 1)",
        "ids[:, None] * i32(arange(501))",
        "f16(ids[:, None] + f16([[0, 1]])) @ concat([t[:2], t[2:4, :8]], axis=1)",
        "concat([t[ids] > 0, ~(t[ids] > 1)], axis=1)[:, 1:]"}) {
    const Tensor whole =
        RunProgram(*MakeCpuDevice(2), absl::StrCat("y = ", expression), inputs, Delivery::kKeep)
            ->at("y");
    ASSERT_GE(whole.bytes(), simd::NonTemporalBytes());
    const Tensor streamed = Compute(expression, inputs);
    EXPECT_TRUE(std::equal(whole.data(), whole.data() + whole.bytes(), streamed.data()))
        << expression;
  }
}

// Bands end within rows, so blocks start at several columns as well as in several planes.
TEST(Cpu, ComputesAValueThatRowsShareAgainWhenItChanges) {
  const NamedTensors inputs = {{"x", RandomIntegers({kF32, {5, 700, 41}}, 1)},
                               {"s", RandomIntegers({kF16, {5, 1, 41}}, 2)},
                               {"wide", RandomIntegers({kF16, {9, 1000}}, 3)},
                               {"long", RandomIntegers({kF32, {3, 20000}}, 4)}};
  for (const char* expression :
       {"x * (s + arange(41)) + s[0]", "sum(x * abs(s) - s[:, :, :1], axis=2)",
        "long * (long[:, :1] + 1) - (sum(long, axis=1, keepdims=True) * 2)",
        "i64(wide) * (arange(1000) * 3 + 1) - i64(wide) // (arange(1000) % 7)"}) {
    ExpectAsInterpreted(expression, inputs);
  }
}

// A value that is also an output has two readers, and so is fused with nothing.
TEST_P(CpuTapes, FuseRunsWithNoChangeToABit) {
  for (const Shape& shape : {Shape{5, 3}, Shape{3, 333}, Shape{2, 9219}}) {
    const NamedTensors inputs = {{"a", RandomReals({kF16, shape}, 1)},
                                 {"b", RandomReals({kF32, shape}, 2)}};
    const std::string program = R"(c = b * 3
d = 1 - c
e = exp(d)
m = a < e
f = where(m, a / e, where(a > b, 2, a))
g = abs(f)
h = max(g, axis=1, keepdims=True)
i = f * f
y = sum(i, axis=1, keepdims=True) * h + a + b * a + a - b + a - b + a * 2 - b
return y)";
    const auto device = MakeCpuDevice(1);
    EXPECT_EQ(
        FirstDifference(RunProgram(*device, program, inputs)->at("y"),
                        RunProgram(*device, program + ", c, d, m, e, f, g, i", inputs)->at("y")),
        "");
  }
}

TEST_P(CpuTapes, KeepIntegersNarrowOnlyWhereNoBitIsLost) {
  const NamedTensors inputs = {{"a", RandomIntegers({kI32, {7, 77}}, 1, 1'000'000'000)},
                               {"b", RandomIntegers({kI32, {7, 77}}, 2, 1'000'000'000)},
                               {"c", RandomIntegers({kI64, {7, 1}}, 3, 1'000'000'000)}};
  for (const char* expression :
       {"a * b + a", "(a + b) // 3", "i64(a) * b", "i32(i64(a) * b) + i64(a) * b",
        "maximum(a, c * 4)", "maximum(i64(a), 2 ** 40) - minimum(i64(b), -2 ** 40)",
        "i64(a) % -2 ** 33", "-i64(minimum(a, -2 ** 31))", "where(a < b, a, 5) - abs(b)",
        "i64(a) < 2 ** 32", "i64(a) + 2 ** 32 == i64(a)", "arange(2 ** 31 - 9, 2 ** 31 + 68) - a",
        "arange(77) * 2 ** 30 < a", "sum(a, axis=1) + max(b, axis=1)", "i64(f32(a) * 8)",
        "i32(f32(a) * 8)", "i64(a > b) * 2 ** 40", "sum((a > b) & ~(a > 0))"}) {
    ExpectAsInterpreted(expression, inputs);
  }
}

}  // namespace
}  // namespace halfpipe
