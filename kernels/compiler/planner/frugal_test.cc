// Plans compute only what is read, and hold no large value whole.
#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/planner/make_plan.h"
#include "kernels/compiler/testing/fake_residents.h"

namespace halfpipe {
namespace {

constexpr int64_t kMiB = 1 << 20;

// `t` has 98 MiB.
Plan PlanOverTable(const std::string& text) {
  const auto f16 = [](Shape shape) { return TensorType{DType::kF16, std::move(shape)}; };
  const FakeResidents tensors({{"t", f16({200'000, 256})},
                               {"u", f16({2000, 256})},
                               {"all", {DType::kI64, {200'000}}},
                               {"few", {DType::kI64, {16}}}});
  return MakePlan(Compile(text, {}, tensors).value());
}

// The most that any one temporary takes: all of it, or one row of its stage.
int64_t LargestTemporary(const Plan& plan) {
  int64_t largest = 0;
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.role != Buffer::Role::kComputed || buffer.is_output) continue;
    const int64_t rows = buffer.band_local ? plan.stages[buffer.first_stage].rows : 1;
    largest = std::max(largest, buffer.bytes() / rows);
  }
  return largest;
}

TEST(Frugal, ComputesOnlyWhatIsSelected) {
  for (const char* text :
       {"f32(t)[few]", "(t * 2 + 1)[few]", "e = exp(t); y = e[few] + e[-few]; return y",
        "softmax(t)[few]", "sum(t, axis=1)[few]", "argmax(t, axis=1)[few]", "t[all][few]",
        "relu(t @ u.T + u[:, 0])[few]", "(u @ t.T).T[few]", "(gelu(t @ u.T) @ u)[:3]",
        "concat([t * 2, t + 1])[5:9]", "concat([t * 2, t + 1])[few]"}) {
    const Plan plan = PlanOverTable(text);
    EXPECT_LT(LargestTemporary(plan), kMiB) << text;
    EXPECT_LT(plan.flops(), 2e7) << text;
    for (const Step& step : plan.own_steps) EXPECT_LT(step.elements(), 100'000) << text;
  }
}

TEST(Frugal, GathersBesideTheStatisticsOfRows) {
  const Plan plan = PlanOverTable("mean(take_along_axis(log_softmax(t), all[:, None]))");
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.role != Buffer::Role::kComputed) continue;
    EXPECT_LE(buffer.elements, 200'000);
  }
}

TEST(Frugal, ComputesAValueOnceIfSelectingWouldSaveNothing) {
  const double once = PlanOverTable("u @ u.T").flops();
  for (const char* text : {"(u @ u.T)[all]", "p = u @ u.T; q = p[few]; return p, q",
                           "p = u @ u.T; y = p[:, :1000] * p[:, 1000:]; return y"}) {
    const Plan plan = PlanOverTable(text);
    const auto multiplies = [](const Step& step) { return step.product() != nullptr; };
    EXPECT_EQ(std::ranges::count_if(plan.own_steps, multiplies), 1) << text;
    EXPECT_LT(plan.flops(), 1.01 * once) << text;
  }
}

TEST(Frugal, GathersManyColumnsOnlyAfterCombiningThem) {
  for (const std::string value : {"sum(t, axis=0)", "argmax(t, axis=0)", "(t[:, 0] @ t)"}) {
    const Plan plan = PlanOverTable(value + "[all[:200]]");
    for (const Step& step : plan.own_steps) {
      if (!step.Has(Instruction::Kind::kGather)) continue;
      EXPECT_EQ(step.elements(), 200) << value;
    }
  }
}

TEST(Frugal, PassesALargeValueThroughItsSumBandByBand) {
  for (const char* text : {
           "sum(t @ u.T, axis=0)",
           "sum(u @ t.T, axis=0)",
           "max(u @ t.T, axis=1)",
           "mean(relu(t @ u.T + u[:, 0]))",
           "min(u @ t.T)",
           "argmin(t @ u.T)",
           "sum(t[all] @ u.T, axis=0)",
           "sum(softmax(t @ u.T), axis=0)",
           "sum(reshape(t, [100, -1, 256]) @ u.T, axis=[0, 1])",
           "p = t @ u.T; y = mean(p * p, axis=0) - mean(p, axis=0) ** 2; return y",
           "p = t @ u.T; y = mean((p - mean(p, axis=0)) ** 2, axis=0); return y",
           "min(sum((t[:, None, :3] - u[:, :3]) ** 2, axis=-1), axis=0)",
           "c = t - mean(t, axis=0); y = c.T @ c; return y",
       }) {
    EXPECT_LT(LargestTemporary(PlanOverTable(text)), 13 * kMiB) << text;
  }
}

TEST(Frugal, PassesATallOperandBandByBandFromEitherSide) {
  for (const char* text : {"u[:2] @ t[all].T", "u[0] @ (t * 2).T", "argmax(t[all] @ u[0])",
                           "u[:2] @ rms_norm(t, 1).T + 1"}) {
    EXPECT_LT(LargestTemporary(PlanOverTable(text)), 2 * kMiB) << text;
  }
}

TEST(Frugal, KeepsOnlyTheStatisticsOfColumns) {
  for (const char* text : {"(t - mean(t, axis=0)) / sqrt(mean((t - mean(t, axis=0)) ** 2, axis=0))",
                           "softmax(t, axis=0)", "max(softmax(t, axis=0))",
                           "(t - min(t, axis=0)) / (max(t, axis=0) - min(t, axis=0))"}) {
    const Plan plan = PlanOverTable(text);
    EXPECT_EQ(plan.kernel_count(), 2) << text;
    EXPECT_LE(LargestTemporary(plan), 1024) << text;
  }
}

TEST(Frugal, KeepsNoStatisticsOfVeryShortColumns) {
  EXPECT_EQ(PlanOverTable("softmax(reshape(t, [2, -1]), axis=0)").kernel_count(), 1);
}

TEST(Frugal, PacksAColumnThatEveryRowReads) {
  const Plan plan = PlanOverTable("sum(t[:, :1] * t[:20000, 0])");
  ASSERT_EQ(plan.kernel_count(), 2);
  EXPECT_EQ(plan.stages.front().steps.front().get().elements(), 20'000);
}

std::string ConcatOfMany(int count, const std::string& part) {
  return absl::StrCat("parts = []\nfor i in range(", count, "):\n  parts += [", part,
                      "]\ny = concat(parts)\nreturn y");
}

TEST(Frugal, EndsStagesBetweenTheManyPartsOfAConcat) {
  const Plan plan = PlanOverTable(ConcatOfMany(2000, "t[:16] * i"));
  int64_t written = 0;
  for (const Stage& stage : plan.stages) {
    EXPECT_LE(stage.written_bytes, kMiB);
    written += stage.written_bytes;
  }
  EXPECT_EQ(written, plan.outputs[0].type.bytes());
  EXPECT_LE(plan.stages.size(), 16);
}

}  // namespace
}  // namespace halfpipe
