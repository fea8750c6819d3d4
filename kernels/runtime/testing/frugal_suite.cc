// The part of DeviceSuite in which plans compute only what is read, and hold no large value whole.
#include <gmock/gmock.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/compiler/planner/plan_template.h"
#include "kernels/compiler/testing/fake_residents.h"
#include "kernels/compiler/testing/random_program.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe {
namespace {

using enum DType;

// Every value counts as large, and every row of over 16 elements as long.
constexpr Tactics kEager{.large_elements = 0, .segment = 2};

// Each makes `p`, of [M, N] or [B, M, N] small whole numbers.
constexpr std::array kValues = {
    "f32(a) * 2",
    "a[:, :1] - w[:, 0]",
    "a[i] + 1",
    "a @ w.T",
    "(w @ a.T).T",
    "b @ w.T",
    "b @ (b[:, :5] * 2).mT",
    "a[i] @ w.T",
    "a[:2] @ (w[j] * 2).T",
    "a[0] @ w[j].T + zeros([1, 1])",
    "(a - max(a, axis=0)).T[:2] @ a[i][:, :3]",
    "b[..., :1].mT @ (b * 2)",
    "relu(a @ w.T) @ w",
    "sum(abs(a[:, None] - w), axis=-1)",
    "argmax(a[:, None] * w, axis=-1)",
    "concat([a * 2, f32(w), a[::-1] + 1])",
    "concat([a @ w.T, a], axis=1)",
};
constexpr std::array kFunctions = {
    "p",
    "relu(p - 1)",
    "p * (arange(p.shape[-1]) % 3)",
    "where(p[..., :1] > 0, p, 1)",
    "p - max(p, axis=-1, keepdims=True)",
    "p - min(p, axis=-2, keepdims=True)",
    "i32(p) % 5",
};
constexpr std::array kUses = {
    "y = f32(sum(s, axis=-2))",
    "y = f32(sum(s, axis=-1))",
    "y = f32(sum(s))",
    "y = f32(mean(s, axis=[0, 1]))",
    "y = max(s, axis=0)",
    "y = min(s)",
    "y = max(s, axis=-2) - f32(sum(s, axis=-2))",
    "c = s - max(s, axis=-2, keepdims=True); y = max(c * min(c, axis=-2, keepdims=True))",
    "y = s[k]",
    "y = s.mT[k[:, None]]",
    "y = s[k][k[:1]] + s[-1]",
    "y = s[k] + max(s)",
    "y = take_along_axis(s, i64(s[..., :1] > 0) * -1)",
    "y = s[..., 1:4, ::2]",
    "y = reshape(s, [-1])[::s.shape[-1] + 1]",
    "y = s",
};

// The same `seed` gives the same remainders of the sizes, so that guards often hold.
NamedTensors InputsFor(int seed, int64_t extra) {
  std::minstd_rand random(seed + 1);
  const auto size = [&](int64_t least, int64_t range) {
    return least + static_cast<int64_t>(random() >> 8) % range;
  };
  const int64_t m = size(14, 14) + extra;
  const int64_t n = size(5, 20) + extra;
  const int64_t depth = size(4, 3);
  return {{"a", RandomIntegers({kF16, {m, depth}}, 1, 1)},
          {"b", RandomIntegers({kF16, {3, m, depth}}, 2, 1)},
          {"w", RandomIntegers({kF16, {n, depth}}, 3, 1)},
          {"i", RandomIntegers({kI64, {m}}, 4, 13)},
          {"j", RandomIntegers({kI32, {n}}, 5, 4)},
          {"k", Tensor::FromValues({kI32, {2}}, std::vector{-1.0, 0.0}).value()}};
}

PlanTemplate EagerTemplate(const std::string& text, const NamedTensors& inputs) {
  CompileMeter meter;
  SizeTrace trace(meter);
  const auto all = [](const Binding& /*binding*/) { return true; };
  Graph graph = Compile(text, TypesOf(inputs), FakeResidents(), meter, {&trace, all}).value();
  return PlanTemplate::Make(std::move(graph), trace, {}, kEager, meter).value();
}

// Null if a guard fails.
std::shared_ptr<const Plan> Resized(const PlanTemplate& plans, const NamedTensors& inputs) {
  std::vector<int64_t> sizes;
  for (const int index : plans.variable_bindings()) {
    const Shape& shape = inputs.at(plans.base()->bindings[index].name).shape();
    sizes.insert(sizes.end(), shape.begin(), shape.end());
  }
  const std::optional<std::vector<int64_t>> values = plans.Evaluate(sizes);
  CompileMeter meter;
  return values ? plans.Instantiate(sizes, *values, meter).value() : nullptr;
}

void ExpectRight(Device& device, const std::shared_ptr<const Plan>& plan, const std::string& text,
                 const NamedTensors& inputs) {
  std::string trace = text;
  for (const auto& [name, input] : inputs) {
    absl::StrAppend(&trace, "\n  ", name, ": ", input.type().ToString());
  }
  SCOPED_TRACE(trace);
  const NamedTensors want = InterpretProgram(text, inputs).value();
  const absl::StatusOr<NamedTensors> got = RunJob(device, MakeJob(plan, inputs));
  ASSERT_TRUE(got.ok()) << got.status();
  for (const auto& [name, output] : want) {
    ASSERT_EQ(FirstDifference(got->at(name), output), "") << "in " << name;
  }
}

}  // namespace

TEST_P(DeviceSuite, RandomProgramsAreRightIfEveryValueIsLarge) {
  for (int seed = 0; seed < GetParam().random_programs && !HasFailure(); ++seed) {
    SCOPED_TRACE(absl::StrCat("seed ", seed));
    const RandomProgram program = MakeRandomProgram(
        seed + 1'000'000, {.max_size = 24, .max_elements = 4000, .max_statements = 2 + seed % 6});
    ExpectRight(device(), EagerTemplate(program.text, program.inputs).base(), program.text,
                program.inputs);
  }
}

TEST_P(DeviceSuite, SelectsFromAndReducesEveryKindOfValueAtSeveralSizes) {
  const int programs = GetParam().random_programs;
  const auto adds_segments = [](const Step& step) {
    return std::holds_alternative<SegmentSumStep>(step.kind);
  };
  int split = 0;
  int resized = 0;
  // The lists' lengths have no common factor, so the seeds go through all their combinations.
  for (int seed = 0; seed < programs && !HasFailure(); ++seed) {
    const std::string text = absl::StrCat("p = ", kValues[seed % kValues.size()],
                                          "\ns = ", kFunctions[seed % kFunctions.size()], "\n",
                                          kUses[seed % kUses.size()], "\nreturn y");
    const PlanTemplate plans = EagerTemplate(text, InputsFor(seed, 0));
    ExpectRight(device(), plans.base(), text, InputsFor(seed, 0));
    if (std::ranges::any_of(plans.base()->own_steps, adds_segments)) ++split;
    for (const int64_t extra : {1, 6}) {
      const NamedTensors inputs = InputsFor(seed, extra);
      const std::shared_ptr<const Plan> plan = Resized(plans, inputs);
      if (plan == nullptr) continue;
      ExpectRight(device(), plan, text, inputs);
      ++resized;
    }
  }
  EXPECT_GE(split, programs / 40);
  EXPECT_GE(resized, programs / 4);
}

TEST_P(DeviceSuite, ChecksAnIndexThatMovedTowardsTheLoads) {
  const NamedTensors inputs = {{"t", RandomIntegers({kF16, {40, 6}}, 1)},
                               {"ids", Tensor::FromValues({kI32, {1}}, std::vector{40.0}).value()}};
  for (const char* text : {"f32(t)[ids]", "(ones([40, 1]) * t[0])[ids]", "softmax(t)[ids]",
                           "(ones([40, 6]) @ t.T)[ids]", "concat([t[:9] * 2, t[9:] + 1])[ids]"}) {
    const absl::Status status =
        RunProgram(device(), text, inputs, Delivery::kKeep, kEager).status();
    EXPECT_EQ(status.code(), absl::StatusCode::kOutOfRange) << text;
    EXPECT_THAT(std::string(status.message()), testing::HasSubstr("index 40")) << text;
  }
}

TEST_P(DeviceSuite, StoresARowThatManyRowsRead) {
  const NamedTensors inputs = {{"x", RandomIntegers({kF16, {70, 5}}, 1)},
                               {"w", RandomIntegers({kF16, {5, 3}}, 2)}};
  for (const std::string text : {"y = x * w[::-1, 1]", "y = sum(x - w[:, 2], axis=1)",
                                 "y = x / sqrt(abs(w.T[0, ::-1]) + 1)"}) {
    const std::shared_ptr<const Plan> plan = EagerTemplate(text, inputs).base();
    EXPECT_EQ(plan->kernel_count(), 2) << text;
    ExpectRight(device(), plan, text, inputs);
  }
}

TEST_P(DeviceSuite, JoinsManyParts) {
  for (const char* part : {"x[i]", "x[39 - i]", "x[i * i % 40]", "x[i // 9]", "x[i, 1:]",
                           "(x * 2)[i].T", "x[i] * i"}) {
    for (const char* axis : {"0", "1"}) {
      ExpectAsInterpreted(absl::StrCat("parts = []\nfor i in range(40):\n  parts += [", part,
                                       "]\ny = concat(parts, axis=", axis, ")\nreturn y"),
                          {{"x", RandomIntegers({kF16, {40, 2, 1}}, 1, 20)}});
    }
  }
}

}  // namespace halfpipe
