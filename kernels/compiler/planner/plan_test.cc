#include "kernels/compiler/plan/plan.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/plan/box.h"
#include "kernels/compiler/plan/describe.h"
#include "kernels/compiler/planner/make_plan.h"
#include "kernels/compiler/testing/fake_residents.h"

namespace halfpipe {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

Plan PlanOf(const std::string& text) {
  const auto f16 = [](Shape shape) { return TensorType{DType::kF16, std::move(shape)}; };
  const FakeResidents tensors({{"x", f16({512, 64})},
                               {"z", f16({512, 64})},
                               {"row", f16({1, 64})},
                               {"w", f16({64, 64})},
                               {"b", f16({64})},
                               {"ids", {DType::kI64, {512}}}});
  return MakePlan(Compile(text, {}, tensors).value());
}

TEST(Plan, FusesIntoOneKernel) {
  for (const char* text : {
           "y = silu(x) * z + b",
           "p = x + z; q = f32(x) * 2; r = x > b; return p, q, r",
           "y = gelu(x @ w.T + b)",
           "y = (x @ w).T + 1",
           "y = softmax(where(z > 0, x * 0.125, -inf))",
           "y = layer_norm(x + z, b, b)",
           "y = w[ids] + x[::-1]",
           "y = transpose(reshape(x, [512, 8, 8]), [1, 0, 2])[2:5] * 2",
           "y = x[:9] * b + concat([-x[:9, 32:], x[:9, :32]], axis=-1) * z[:9]",
           "y = exp(concat([row * b, w[ids[:1]], -row]))",
           "y = concat([row[:, 20:], row[:, :20]], axis=-1) + b",
           "s, i = topk(where(ids > 0, f32(row @ x.T) * 0.5, -inf), 5); return s, i",
       }) {
    EXPECT_EQ(PlanOf(text).kernel_count(), 1) << text;
  }
}

TEST(Plan, IsinFusesWithAProductAndItsTopK) {
  const Plan plan = PlanOf("s, i = topk(where(isin(ids, ids[:9]), -inf, x @ b), 5)");
  const auto searches = [](const Step& step) { return step.Has(Instruction::Kind::kContains); };
  const auto step = std::ranges::find_if(plan.own_steps, searches);
  ASSERT_NE(step, plan.own_steps.end());
  EXPECT_TRUE(step->Has(Instruction::Kind::kReceive));
  EXPECT_TRUE(step->Has(Instruction::Kind::kYield));
  EXPECT_EQ(PlanOf("isin(ids, [3, 5, 8])").kernel_count(), 1);
}

TEST(Plan, RotatesHalvesInOneStepUnlessTheyAreManyAndShort) {
  const auto steps = [](int rows, int half) {
    return PlanOf(absl::StrCat("n = ", half, "; t = reshape(x[:", rows, "] @ w.T, [-1, 2 * n])\n",
                               "y = t * 2 + concat([-t[:, n:], t[:, :n]], axis=-1) * 3; return y"))
        .kernel_count();
  };
  EXPECT_EQ(steps(1, 16), 2);
  EXPECT_EQ(steps(512, 512), 2);
  EXPECT_EQ(steps(512, 16), 4);
}

TEST(Plan, ComputesOnlyTheSlicesThatAConcatJoins) {
  for (const char* text : {
           "t = exp(x[:, None] * z); y = concat([t[0, 0], t[1, 2]]) + 1",
           "t = x @ z.T; y = concat([t[0, :64], b]) + 1",
           "t = arange(1000000000); y = concat([t[:32], t[-32:]]) + 1",
           "t = i32(x[:, None] * z); y = concat([concat([t[0, 0], t[1, 2]]), ids[:128]]) + 1",
       }) {
    const Plan plan = PlanOf(text);
    for (const Buffer& buffer : plan.buffers) {
      if (buffer.role != Buffer::Role::kComputed) continue;
      EXPECT_LE(buffer.elements, 256) << text;
    }
  }
}

TEST(Plan, DropsWorkThatNoOutputNeeds) {
  EXPECT_EQ(PlanOf("unused = x @ w; y = x + 1; return y").flops(), 512 * 64);
  EXPECT_EQ(PlanOf("y = reshape(x, [64, 512])").kernel_count(), 0);
}

TEST(Plan, KnowsWhichOutputsAreCasts) {
  const Plan plan = PlanOf("p, q = f16(x), x");
  EXPECT_TRUE(plan.outputs[0].is_cast);
  EXPECT_FALSE(plan.outputs[1].is_cast);
}

TEST(Plan, PassesBandsThroughAFeedForwardBlock) {
  const Plan plan = PlanOf("y = gelu(x @ w.T + b) @ w + x");
  ASSERT_EQ(plan.stages.size(), 1);
  EXPECT_EQ(plan.stages[0].rows, 512);
  EXPECT_THAT(plan.stages[0].cell_row_bytes, ElementsAre(64 * 2));
  EXPECT_TRUE(plan.buffers[plan.outputs[0].buffer].band_local);
}

TEST(Plan, ScratchDoesNotGrowWithDepth) {
  const auto scratch = [](int layers) {
    const Plan plan =
        PlanOf(absl::StrCat("h = x\nfor i in range(", layers,
                            "):\n  h = layer_norm(h + gelu(h @ w) @ w, b, b)\ny = h"));
    EXPECT_EQ(plan.stages.size(), 1);
    return std::reduce(plan.stages[0].cell_row_bytes.begin(), plan.stages[0].cell_row_bytes.end());
  };
  EXPECT_EQ(scratch(24), scratch(6));
}

TEST(Plan, DescribesWhatWasFused) {
  EXPECT_THAT(
      DescribeKernels(PlanOf("y = gelu(x @ w.T + b)")),
      ElementsAre(HasSubstr("matmul f16[512, 64] @ f16[64, 64]: add, gelu, f16; reads x, w, b;")));
}

TEST(Plan, ATopKIsAKindOfItsOwn) {
  const Step ranked = PlanOf("s, i = topk(x, 5); return s, i").own_steps.at(0);
  EXPECT_EQ(std::get<TopKStep>(ranked.kind).k, 5);
  EXPECT_EQ(ranked.product(), nullptr);
  EXPECT_EQ(ranked.ExtentOf(std::get<TopKStep>(ranked.kind).values, 2, 4).highest, 4 * 5 - 1);

  const Step search = PlanOf("y = argmax(row @ x.T, axis=1)").own_steps.at(0);
  EXPECT_EQ(std::get<TopKStep>(search.kind).k, 1);
  EXPECT_EQ(search.product()->depth, 64);
}

TEST(Plan, LeavesOutARoundingOnlyIfAStoreRepeatsIt) {
  const auto roundings = [](const std::string& text) {
    const Tape tape = PlanOf(text).own_steps.at(0).tape;
    return std::ranges::count(tape, Op::kRoundToF16, &Instruction::op);
  };
  EXPECT_EQ(roundings("y = x + z"), 0);
  EXPECT_EQ(roundings("y = f32(f16(x + z))"), 1);
  EXPECT_EQ(roundings("y = bf16(f16(x + z))"), 1);
  EXPECT_EQ(roundings("p = f16(x + z); q = p * 2; return p, q"), 1);
}

TEST(Plan, KnowsHowMuchOfAnInputSomeRowsRead) {
  const auto read = [](const std::string& text, const std::string& name) {
    const Plan plan = PlanOf(text);
    const auto binding = std::ranges::find(plan.bindings, name, &Binding::name);
    return plan.ElementsRead(static_cast<BufferId>(binding - plan.bindings.begin()), 0, 2, 10);
  };
  EXPECT_EQ(read("y = x @ w", "x"), 10 * 64);
  EXPECT_EQ(read("y = x @ w", "w"), 64 * 64);
  EXPECT_EQ(read("y = sum(x * x[::-1], axis=1)", "x"), 510 * 64);
  EXPECT_EQ(read("y = sum(w[ids], axis=1)", "w"), 64 * 64);
  EXPECT_EQ(read("y = sum(w[ids], axis=1)", "ids"), 10);
}

TEST(Plan, ReleasesATemporaryWithTheLastStageThatReadsIt) {
  const Plan plan = PlanOf("t = ones([2048, 64]) @ w; y = (t @ t.T) @ t");
  ASSERT_EQ(plan.stages.size(), 2);
  ASSERT_EQ(plan.stages[0].allocated.size(), 1);
  EXPECT_THAT(plan.stages[0].released, ElementsAre());
  EXPECT_THAT(plan.stages[1].allocated, ElementsAre(plan.outputs[0].buffer));
  EXPECT_THAT(plan.stages[1].released, ElementsAre(plan.stages[0].allocated[0]));
}

TEST(Plan, BoxesCoverARangeOfRowsInOrder) {
  const LoopNest step{.shape = {3, 4, 5, 2}, .row_rank = 1};
  const Layout dense = DenseLayout(step.shape);
  for (int64_t begin = 0; begin < 60; ++begin) {
    for (int64_t end = begin + 1; end <= 60; ++end) {
      int64_t next = 2 * begin;
      for (const Box& box : BoxesOf(step, begin, end)) {
        ASSERT_EQ(box.OffsetIn(dense), next);
        next += ElementCount(box.shape);
        ASSERT_EQ(ExtentOf(box.shape, {box.OffsetIn(dense), dense.strides}).highest, next - 1);
      }
      ASSERT_EQ(next, 2 * end);
    }
  }
}

}  // namespace
}  // namespace halfpipe
