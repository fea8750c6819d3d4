// Each kind of ranking against the interpreter, on scores in every order that it treats
// differently.
#include <gtest/gtest.h>

#include <cstdint>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/runtime/testing/jobs.h"
#include "kernels/simd/testing.h"

namespace halfpipe::cpu {
namespace {

using enum DType;

void ExpectRanksOf(const std::string& program, const NamedTensors& inputs) {
  const NamedTensors got = RunProgram(*MakeCpuDevice(3), program, inputs).value();
  const NamedTensors want = InterpretProgram(program, inputs).value();
  for (const auto& [name, output] : want) {
    EXPECT_EQ(FirstDifference(got.at(name), output), "")
        << name << " of " << program << " on " << inputs.begin()->second.type().ToString();
  }
}

// `expression` has random reals `x`, random integers `n` from -3 to 3, and the columns `j`.
Tensor Scores(const std::string& expression, const Shape& shape) {
  const std::string program =
      absl::StrCat("j = arange(", shape.back(), ") + 0 * n\ny = ", expression, "\nreturn y, x");
  return RunProgram(*MakeCpuDevice(1), program,
                    {{"x", RandomReals({kF32, shape}, 1)}, {"n", RandomIntegers({kI64, shape}, 2)}})
      ->at("y");
}

constexpr const char* kScores[] = {  // NOLINT(modernize-avoid-c-arrays)
    "x",
    "f16(n)",
    "f32(j)",
    "bf16(-j)",
    "0 * x",  // both zeros
    "where(x > 0.99, nan, where(n == 3, inf, x))",
    "where(x > 0, nan, -inf)",
    "where(x > 0.998, x, -inf)",
    "f32(j % 32 == 0) + x / 2",  // the best all fall in one group of the filter
    "n > 0",
    "i32(x * 1000)",
    "i64(x * 2.0 ** 62)",
    "where(n > 0, 2 ** 63 - 1, -2 ** 63 + 0 * n)"};

HP_TEST_ON_EVERY_TARGET(Rankings);

TEST_P(Rankings, MatchTheInterpreter) {
  struct Sizes {
    int64_t rows, length, k;
  };
  for (const auto [rows, length, k] : {Sizes{37, 1, 1},
                                       {37, 2, 1},
                                       {37, 3, 1},
                                       {37, 4, 2},
                                       {19, 20, 5},
                                       {3, 27, 27},
                                       {2, 150, 150},
                                       {5, 64, 1},
                                       {5, 250, 1},
                                       {2, 1001, 1},
                                       {1, 4099, 1},
                                       {1, 8200, 1},
                                       {2, 700, 20},
                                       {1, 4200, 3},
                                       {1, 2600, 100},
                                       {1, 4200, 200}}) {
    for (const char* scores : kScores) {
      SCOPED_TRACE(scores);
      ExpectRanksOf(absl::StrCat("s, i = topk(x, ", k, ")"),
                    {{"x", Scores(scores, {rows, length})}});
    }
  }
}

TEST_P(Rankings, RunDownColumns) {
  for (const char* scores :
       {"f16(n)", "where(x > 0.99, nan, x)", "where(x > 0.5, 0 * x, -inf)", "n"}) {
    for (const Shape& shape :
         {Shape{2, 100, 70}, Shape{1, 700, 5}, Shape{3, 9, 131}, Shape{1, 3, 4200}}) {
      ExpectRanksOf(
          "s, i = topk(x.mT, 3); t, j = topk(x.mT, 1)\n"
          "a, b = argmax(x, axis=1), argmin(x[:, ::-1], axis=1)",
          {{"x", Scores(scores, shape)}});
    }
  }
}

TEST(Ranking, RunsDownColumnsOfConcatsAndGathers) {
  ExpectRanksOf(
      "a = argmax(concat([x, -x]), axis=0); b = argmin(concat([x, x[::-1]], axis=1), axis=0)\n"
      "c = argmax(x[arange(20) % 7] + x[:1], axis=0)",
      {{"x", Scores("f16(x)", {9, 150})}});
}

// Threads share the row, so its tiles end in any order.
TEST(Ranking, BreaksTiesByColumnInAnyOrderOfTiles) {
  ExpectRanksOf("s, i = topk(x, 3000); a = argmax(x)", {{"x", Scores("f32(n)", {600'000})}});
}

TEST(Ranking, MergesMoreThanOneTileCanSort) {
  ExpectRanksOf("s, i = topk(x, 140000)", {{"x", Scores("f16(x)", {330'001})}});
  ExpectRanksOf("s, i = topk(x, 131100)", {{"x", Scores("i32(x * 500)", {2, 131'100})}});
}

TEST(Sort, MergesTheRunsOfLongRows) {
  for (const char* elements : {"x", "f32(j)", "bf16(-j)", "where(x > 0, nan, n * x * 0)", "n > 0",
                               "i32(x * 1000)", "i64(x * 2.0 ** 62) + n"}) {
    SCOPED_TRACE(elements);
    ExpectRanksOf("s, i = sort(x), argsort(x)", {{"x", Scores(elements, {140'001})}});
  }
  ExpectRanksOf("s, i = sort(x, axis=0), argsort(x, axis=0)",
                {{"x", Scores("f16(x)", {70'000, 2})}});
}

// More than 256 segments take two merges. Each value's positions are known without a reference.
TEST(Sort, MergesTwiceWhereOneMergeCannotTakeAllRuns) {
  constexpr const char* kProgram =
      "period, rounds = 4099, 4100\n"
      "j = arange(period * rounds)\n"
      "order = argsort(i32(period - 1 - j % period))\n"
      "sum(order != j % rounds * period + period - 1 - j // rounds)";
  EXPECT_EQ(RunProgram(*MakeCpuDevice(2), kProgram).value().at("result").ValueAt(0), 0);
}

}  // namespace
}  // namespace halfpipe::cpu
