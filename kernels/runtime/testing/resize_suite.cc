// The part of DeviceSuite in which one compile serves many sizes.
#include <map>
#include <random>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/planner/plan_cache.h"
#include "kernels/compiler/testing/fake_residents.h"
#include "kernels/compiler/testing/random_program.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe {
namespace {

// Expects a call through the cache to end as a fresh compile does in the interpreter, error or not.
void ExpectRightThroughCache(PlanCache& cache, Device& device, const std::string& text,
                             const NamedTensors& inputs) {
  std::string trace = text;
  for (const auto& [name, input] : inputs) {
    absl::StrAppend(&trace, "\n  ", name, ": ", input.type().ToString());
  }
  SCOPED_TRACE(trace);
  const absl::StatusOr<NamedTensors> want = InterpretProgram(text, inputs);
  const auto plan = cache.GetOrCompile(text, TypesOf(inputs), FakeResidents());
  if (!plan.ok()) {
    ASSERT_EQ(plan.status(), want.status());
    return;
  }
  // The interpreter also checks indices that no output depends on.
  if (absl::IsOutOfRange(want.status())) return;
  ASSERT_TRUE(want.ok()) << want.status();
  const absl::StatusOr<NamedTensors> got = RunJob(device, MakeJob(*plan, inputs));
  ASSERT_TRUE(got.ok()) << got.status();
  for (const auto& [name, output] : *want) {
    ASSERT_EQ(FirstDifference(got->at(name), output), "") << "in " << name;
  }
}

// Equal sizes shrink alike, so that most programs stay valid. Sums stay exact, having fewer terms.
NamedTensors Shrunk(const NamedTensors& inputs, std::mt19937& random) {
  std::map<int64_t, int64_t> smaller;
  NamedTensors shrunk;
  for (const auto& [name, input] : inputs) {
    Shape shape = input.shape();
    for (int64_t& size : shape) {
      const bool shrinks = size > 1 && random() % 3 == 0;
      size = smaller.try_emplace(size, shrinks ? static_cast<int64_t>(random()) % size : size)
                 .first->second;
    }
    shrunk[name] = input.Slice(0, shape);
  }
  return shrunk;
}

}  // namespace

TEST_P(DeviceSuite, RandomProgramsAreRightAtOtherSizes) {
  constexpr int kSizesEach = 6;
  PlanCache cache(1 << 24);
  const int programs = GetParam().random_programs / 2;
  for (int seed = 0; seed < programs && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const RandomProgram program = MakeRandomProgram(
        seed, {.max_size = 24, .max_elements = 4000, .max_statements = 1 + seed % 5});
    std::mt19937 random(seed);
    for (int turn = 0; turn < kSizesEach; ++turn) {
      ExpectRightThroughCache(cache, device(), program.text, Shrunk(program.inputs, random));
    }
  }
  EXPECT_GE(cache.stats().resized, programs / 4);
}

TEST_P(DeviceSuite, RotatedHalvesAreRightAtEveryWidth) {
  PlanCache cache(1 << 24);
  const std::string text =
      "x: f16[N, D]\ny = x * arange(D) + concat([-x[:, D // 2:], x[:, :D // 2]], axis=1) * N";
  for (const int64_t width : {64, 32, 33, 48, 47, 30, 2, 1, 96}) {
    for (const int64_t rows : {3, 1, 7}) {
      ExpectRightThroughCache(cache, device(), text,
                              {{"x", RandomIntegers({DType::kF16, {rows, width}}, width)}});
    }
  }
  EXPECT_GE(cache.stats().resized, 9);
}

TEST_P(DeviceSuite, ArithmeticOnSizesIsRightAtEverySize) {
  for (const char* body : {
           "y = concat([x[1:] * N, x[N // 2:][::-1]]) + arange(2 * N - 1 - N // 2)[:, None]",
           "a = x[-3:]; b = x[2:N - 2:3]; c = x[N - 1]; d = x[:7] / N; return a, b, c, d",
           "y = reshape(x, [-1])[N:] + f16(N * 0.5) + (N > 9) + max(x) + N % 4",
           "a = mean(f32(x), axis=0); s, i = topk(x.T, 1 + N // 3); return a, s, i",
           "y = reshape(x[:N // 2 * 2], [2, -1, 6]).mT @ ones([N // 2, 3]) + x[i64([0, -1])][0, 0]",
           "a = x[-1] * N; b = sum(concat([x, a[None]]), axis=0); y = (a @ b) * x[N // 2]",
           "y = where(arange(N)[:, None] >= arange(N), f32(x @ x.T), -N)",
       }) {
    PlanCache cache(1 << 24);
    const std::string text = absl::StrCat("x: f16[N, 6]\n", body);
    for (const int64_t rows : {17, 0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 23, 24, 30, 31, 36, 41}) {
      ExpectRightThroughCache(cache, device(), text,
                              {{"x", RandomIntegers({DType::kF16, {rows, 6}}, rows)}});
    }
    EXPECT_GE(cache.stats().resized, 4) << text;
  }
}

}  // namespace halfpipe
