// How plans treat tensors that grow: appends, concats that are only read, and attention.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "kernels/compiler/planner/make_plan.h"
#include "kernels/compiler/testing/fake_residents.h"

namespace halfpipe {
namespace {

constexpr int64_t kRows = 100'000;

// `sent` is an input, and the others are resident. The output `y` is stored.
Plan PlanWithState(const std::string& text, const Storing& storing = {.outputs = {"y"}}) {
  const auto f16 = [](Shape shape) { return TensorType{DType::kF16, std::move(shape)}; };
  const FakeResidents residents({{"t", f16({kRows, 64})},
                                 {"cache", f16({1, kRows, 64})},
                                 {"rows", f16({5, 64})},
                                 {"ids", {DType::kI64, {3}}}});
  return MakePlan(Compile(text, {{"sent", f16({kRows, 64})}}, residents).value(), {}, storing);
}

int64_t LargestComputed(const Plan& plan) {
  int64_t largest = 0;
  for (const Buffer& buffer : plan.buffers) {
    if (buffer.role == Buffer::Role::kComputed) largest = std::max(largest, buffer.elements);
  }
  return largest;
}

TEST(State, AnAppendComputesOnlyItsNewRows) {
  struct Case {
    const char* text;
    int64_t kept_rows;
    int64_t new_rows;
  };
  for (const auto& [text, kept_rows, new_rows] : {
           Case{"y = concat([t, rows])", kRows, 5},
           {"y = concat([t, rows * 2, rows[:1]])", kRows, 6},
           {"y = concat([concat([t, rows]), -rows])", kRows, 10},
           {"y = f16(concat([t, f32(rows) / 3]))", kRows, 5},
           {"y = concat([t, -t, rows])", kRows, kRows + 5},
           {"y = concat([t[:-7], rows])", kRows - 7, 5},
           {"y = concat([cache, rows[None]], axis=1)", kRows, 5},
           {"y = reshape(concat([t, rows]), [-1, 8, 8])", kRows, 5},
           {"y = t[:10]", 10, 0},
       }) {
    SCOPED_TRACE(text);
    const Plan plan = PlanWithState(text);
    const Plan::Output& output = plan.outputs.at(0);
    ASSERT_NE(output.prefix, kNoBuffer);
    EXPECT_EQ(plan.buffers[output.prefix].elements, kRows * 64);
    EXPECT_EQ(output.prefix_elements, kept_rows * 64);
    EXPECT_EQ(output.type.elements(), (kept_rows + new_rows) * 64);
    EXPECT_EQ(plan.buffers[output.buffer].bytes(), output.buffer_type().bytes());
    EXPECT_LE(LargestComputed(plan), new_rows * 64);
  }
}

TEST(State, AStoredScatterComputesOnlyItsRows) {
  for (const char* text : {
           "y = scatter(t, ids, rows[:3] / 3)",
           "y = scatter_add(t, ids, 1)",
           "y = f16(scatter_add(f32(scatter(t, 7, rows[0])), ids, rows[2:]))",
           "y = scatter(cache[0], ids, t[ids] * 2)[None]",
           "y = scatter_add(t, ids, 1); z = y[ids] + y[-2]; return y, z",
       }) {
    SCOPED_TRACE(text);
    const Plan plan = PlanWithState(text);
    const Plan::Output& output = plan.outputs.at(0);
    ASSERT_GE(output.patch, 0);
    EXPECT_EQ(output.prefix_elements, kRows * 64);
    const int64_t count = plan.outputs.at(output.patch).type.elements();
    EXPECT_EQ(plan.outputs.at(output.patch + 1).type, (TensorType{DType::kF16, {count, 64}}));
    EXPECT_LE(LargestComputed(plan), 6 * 64);
  }
  for (const char* text :
       {"z = scatter(t, ids, 0)", "y = scatter(sent, ids, 0)", "y = scatter(t[::-1], ids, 0)",
        "y = scatter(t, ids, 0) * 2", "y = scatter(f32(t), ids, 0)", "y = scatter(rows, ids, 0)",
        "y = f16(bf16(scatter(t, ids, 0)))", "y = scatter(t, arange(100000), sent)"}) {
    EXPECT_EQ(PlanWithState(text).outputs.at(0).patch, -1) << text;
  }
}

TEST(State, OnlyTheLeadingRowsOfAResidentAreAPrefix) {
  for (const char* text :
       {"z = concat([t, rows])", "y = concat([sent, rows])", "y = concat([t[1:], rows])",
        "y = concat([t, t], axis=1)", "y = concat([t, f32(rows)])", "y = bf16(concat([t, rows]))",
        "y = concat([t * 2, rows])", "y = concat([t[:5], t])", "y = t[:, :32]", "y = t[::2]",
        "y = t"}) {
    EXPECT_EQ(PlanWithState(text).outputs.at(0).prefix, kNoBuffer) << text;
  }
  EXPECT_NE(PlanWithState("y = concat([sent, rows])", {{"y"}, {"sent"}}).outputs.at(0).prefix,
            kNoBuffer);
}

TEST(State, ALargeConcatIsReadInPlace) {
  for (const char* use :
       {"z = sum(c * 2, axis=0)", "z = argmax(rows @ c.T, axis=1)", "z = argmax(c @ rows[0])",
        "z = c.T @ c", "z = c[ids]", "z = c[-1] + 1", "z = max(concat([c, -rows]))",
        "z = f32(c).T @ ones([c.shape[0], 2])",
        "z = argmax(rows @ f16(concat([t, f32(rows) / 3])).T, axis=1)",
        "k = concat([cache, t[None]]); z = attention(reshape(rows, [2, 5, 32]), k[..., :32], k)",
        "z = attention(rows[None], c[None], c[None], causal=True)"}) {
    const Plan plan = PlanWithState(std::string("c = concat([t, rows * 2])\n") + use);
    EXPECT_LE(LargestComputed(plan), kRows + 5) << use;
  }
}

TEST(State, AttentionIsOneKernelWithItsEpilogue) {
  for (const char* text :
       {"z = attention(reshape(rows, [4, 5, 16]), cache[..., :16], cache[..., 16:48]) * 2",
        "z = transpose(attention(reshape(rows, [4, 5, 16]), cache[..., :16], cache), [1, 0, 2])"}) {
    EXPECT_EQ(PlanWithState(text).kernel_count(), 1) << text;
  }
}

}  // namespace
}  // namespace halfpipe
