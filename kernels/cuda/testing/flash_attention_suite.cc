// The tests of KernelSuite that aim at flash attention. Sizes and scales are arguments of its
// kernels, so the tests vary those freely, and share a few kernels among them.
#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <limits>
#include <random>
#include <span>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "halfpipe/half.h"
#include "kernels/cuda/lowering.h"
#include "kernels/cuda/testing/kernel_suite.h"
#include "kernels/cuda/testing/programs.h"

namespace halfpipe::cuda {
namespace {

using enum DType;

// For calls whose weights are all 0 or 1, in which a single key too many or too few shows.
constexpr double kUnrounded = AttentionTolerance(kF32);

void ExpectAttends(Device& device, const std::string& program, const NamedTensors& inputs,
                   double tolerance) {
  std::string trace = program;
  for (const auto& [name, input] : inputs) {
    absl::StrAppend(&trace, "\n  ", name, ": ", input.type().ToString());
  }
  SCOPED_TRACE(trace);
  // On a GPU that has the kernel, the call must not take the other route.
  const Job job = JobFor(program, inputs);
  const auto lowered = Lower(*job.plan, {FastPath::kFlashAttention});
  ASSERT_THAT(lowered->sources, ::testing::Contains(::testing::HasSubstr("flash::Attention")));

  const absl::StatusOr<NamedTensors> outputs = RunProgram(device, program, inputs);
  ASSERT_EQ(outputs.status(), absl::OkStatus());
  const Tensor& got = outputs->at("y");
  const Tensor want = InterpretProgram(program, inputs).value().at("y");
  for (int64_t i = 0; i < want.elements(); ++i) {
    if (std::isnan(want.ValueAt(i))) {
      ASSERT_TRUE(std::isnan(got.ValueAt(i))) << "element " << i;
    } else {
      ASSERT_NEAR(got.ValueAt(i), want.ValueAt(i), tolerance) << "element " << i;
    }
  }
}

// Two groups of three heads. With up to 10 queries, warps divide the keys; with more, the rows.
NamedTensors GroupedHeads(int64_t queries, int64_t keys, DType dtype = kF16, int64_t depth = 24,
                          int64_t width = 16) {
  return {{"q", RandomReals({dtype, {6, queries, depth}}, 1)},
          {"k", RandomReals({dtype, {2, keys, depth}}, 2)},
          {"v", RandomReals({dtype, {2, keys, width}}, 3)}};
}

std::string AttentionWith(absl::string_view options) {
  return absl::StrCat("y = f32(attention(q, k, v, ", options, "))");
}

TEST_P(KernelSuite, FlashAttentionSeesExactlyTheCausalKeys) {
  struct Sizes {
    int64_t queries, keys;
  };
  for (const auto [queries, keys] :
       {Sizes{2, 2}, {7, 3}, {9, 64}, {4, 578}, {11, 1}, {50, 65}, {90, 40}, {44, 577}}) {
    const NamedTensors inputs = GroupedHeads(queries, keys);
    ExpectAttends(*usual_, AttentionWith("causal=True, scale=0"), inputs, kUnrounded);
    ExpectAttends(*usual_, AttentionWith("causal=True, scale=2"), inputs, AttentionTolerance(kF16));
  }
  // Bands cut the queries of a head.
  ExpectAttends(*tiny_, AttentionWith("causal=True, scale=0"), GroupedHeads(13, 20), kUnrounded);
}

TEST_P(KernelSuite, FlashAttentionTakesGroupsInSectionsThatFitTheCache) {
  // Two groups fit, so one of the three sections is short.
  const auto device = GetParam().open({.chunk_elements = 1300});
  ExpectAttends(*device, AttentionWith("causal=True, scale=0"),
                {{"q", RandomReals({kF16, {15, 9, 24}}, 1)},
                 {"k", RandomReals({kF16, {5, 30, 24}}, 2)},
                 {"v", RandomReals({kF16, {5, 30, 16}}, 3)}},
                kUnrounded);
}

TEST_P(KernelSuite, FlashAttentionSurvivesHugeScoresOfEitherSign) {
  for (const int64_t queries : {3, 12}) {
    NamedTensors inputs = GroupedHeads(queries, 600);
    // Whole dot products are exact, and some of the highest are tied.
    for (const char* name : {"q", "k"}) inputs[name] = RandomIntegers(inputs[name].type(), *name);
    for (const char* scale : {"1234.5", "3e15", "1e30", "-1234.5"}) {
      ExpectAttends(*usual_, AttentionWith(absl::StrCat("scale=", scale)), inputs, kUnrounded);
    }
  }
}

TEST_P(KernelSuite, FlashAttentionPropagatesNanToNoOtherQuery) {
  for (const int64_t queries : {3, 12}) {
    for (const char* name : {"q", "k", "v"}) {
      NamedTensors inputs = GroupedHeads(queries, 600);
      const std::span<Half> elements = inputs[name].mutable_view<Half>();
      elements[elements.size() / 3] = Half(NAN);
      ExpectAttends(*usual_, AttentionWith("scale=1"), inputs, AttentionTolerance(kF16));
    }
  }
}

// As in examples/llama.hp.
TEST_P(KernelSuite, FlashAttentionReadsAGrowingCacheInPlace) {
  const auto program = [](int scale) {
    return absl::StrCat(
        "def by_head(t): return transpose(t, [1, 0, 2])\n"
        "keys, values = concat([past[:, 1, 0], k]), concat([past[:, 1, 1], v])\n"
        "y = f32(attention(by_head(q), by_head(keys), by_head(values), causal=True, scale=",
        scale, "))");
  };
  for (const int64_t length : {0, 1, 63, 64, 128, 512}) {
    const NamedTensors inputs = {{"past", RandomReals({kF16, {length, 2, 2, 2, 64}}, 1)},
                                 {"q", RandomReals({kF16, {1, 6, 64}}, 2)},
                                 {"k", RandomReals({kF16, {1, 2, 64}}, 3)},
                                 {"v", RandomReals({kF16, {1, 2, 64}}, 4)}};
    ExpectAttends(*usual_, program(0), inputs, kUnrounded);
    ExpectAttends(*usual_, program(1), inputs, AttentionTolerance(kF16));
  }
}

// Each span is followed by NaN, which would reach the results if it were read.
TEST_P(KernelSuite, FlashAttentionReadsOnlyItsSpans) {
  NamedTensors inputs = GroupedHeads(1, 1);
  const auto in_spans = [&](int64_t features, std::initializer_list<int64_t> lengths) {
    std::vector<std::string> spans;
    for (const int64_t length : lengths) {
      const std::string name = absl::StrCat("x", inputs.size());
      const int64_t stride = features + 8 * (1 + std::ssize(spans));
      Tensor& padded = inputs[name] = RandomReals({kF16, {2, length + 1, stride}}, inputs.size());
      for (int64_t i = 0; i < padded.elements(); ++i) {
        if (i % stride < features && i / stride % (length + 1) < length) continue;
        padded.mutable_view<Half>()[i] = Half(NAN);
      }
      spans.push_back(absl::StrCat(name, "[:, :-1, :", features, "]",
                                   spans.size() % 2 == 1 ? "[:, ::-1]" : ""));
    }
    return absl::StrCat("concat([", absl::StrJoin(spans, ", "), "], axis=1)");
  };
  const std::string keys = in_spans(24, {3, 1, 2, 190, 64, 7});
  const std::string values = in_spans(16, {64, 130, 1, 72});
  for (const int64_t queries : {2, 20}) {
    inputs["q"] = RandomReals({kF16, {6, queries, 24}}, 1);
    ExpectAttends(*usual_, absl::StrCat("y = f32(attention(q, ", keys, ", ", values, ", scale=2))"),
                  inputs, AttentionTolerance(kF16));
  }
}

TEST_P(KernelSuite, FlashAttentionTakesAPaddingMask) {
  constexpr int64_t kKeys = 601;
  NamedTensors inputs = GroupedHeads(12, kKeys, kBf16, 32, 32);
  for (auto& [name, tensor] : inputs) {
    Shape shape = tensor.type().shape;
    shape.insert(shape.begin(), name == "q" ? 3 : 1);
    tensor = RandomReals({kBf16, shape}, name[0]);
  }
  // One batch sees no key, one sees its first 70, and one every third from 400 on.
  std::vector<double> seen(3 * kKeys);
  for (int64_t key = 0; key < kKeys; ++key) {
    seen[kKeys + key] = key < 70 ? 1 : 0;
    seen[2 * kKeys + key] = key >= 400 && key % 3 == 0 ? 1 : 0;
  }
  inputs["seen"] = Tensor::FromValues({kBool, {3, 1, 1, kKeys}}, seen).value();
  ExpectAttends(*usual_, AttentionWith("mask=seen, scale=0, causal=True"), inputs, kUnrounded);
  ExpectAttends(*usual_, AttentionWith("mask=seen, scale=-2"), inputs, AttentionTolerance(kBf16));
}

TEST_P(KernelSuite, FlashAttentionAddsAMaskOfAnyMagnitude) {
  constexpr int64_t kKeys = 77;
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  NamedTensors inputs = GroupedHeads(3, kKeys, kF16, 72, 136);
  inputs["bias"] = RandomReals({kF32, {6, 3, kKeys}}, 4);
  inputs["gain"] = RandomReals({kF16, {6, 1, 136}}, 5);
  const std::span<float> bias = inputs["bias"].mutable_view<float>();
  const auto row = [&](int index) { return bias.subspan(index * kKeys, kKeys); };
  std::ranges::fill(row(0), -kInfinity);
  std::ranges::fill(row(1), -kInfinity);
  row(1)[70] = std::numeric_limits<float>::lowest();
  std::ranges::fill(row(2).first(66), -1e9F);
  row(3)[5] = 3e38F;
  row(4)[76] = kInfinity;
  row(5)[0] = NAN;
  ExpectAttends(*usual_, "y = f32(attention(q, k, v, mask=bias)) * gain", inputs,
                AttentionTolerance(kF16));
}

TEST_P(KernelSuite, FlashAttentionTakesHeadsOf128Features) {
  const TensorType type = {kBf16, {1, 200, 128}};
  ExpectAttends(
      *usual_, AttentionWith("causal=True, scale=1"),
      {{"q", RandomReals(type, 1)}, {"k", RandomReals(type, 2)}, {"v", RandomReals(type, 3)}},
      AttentionTolerance(kBf16));
}

TEST_P(KernelSuite, FlashAttentionRepeatsItsBitsWhenKeysAreSplit) {
  const NamedTensors inputs = GroupedHeads(2, 3000);
  ExpectAttends(*usual_, AttentionWith("scale=2"), inputs, AttentionTolerance(kF16));
  const auto run = [&] {
    return RunProgram(*usual_, AttentionWith("scale=1"), inputs).value().at("y");
  };
  const Tensor first = run();
  for (int repeat = 0; repeat < 3; ++repeat) EXPECT_EQ(FirstDifference(run(), first), "");
}

// Each call compiles a kernel of its own.
TEST_P(KernelSuite, RandomFlashAttentionIsAsDefined) {
  for (int seed = 0; seed < GetParam().random_programs / 8 && !HasFailure(); ++seed) {
    std::mt19937 random(seed);
    const auto one_of = [&]<typename T>(std::initializer_list<T> choices) {
      return choices.begin()[random() % choices.size()];
    };
    const auto size = [&](std::initializer_list<int64_t> choices) { return one_of(choices); };
    const DType dtype = one_of({kF16, kBf16});
    const int64_t batch = size({1, 2});
    const int64_t groups = size({1, 2, 3});
    const int64_t heads = groups * size({1, 2, 5});
    const int64_t queries = size({1, 1, 3, 17, 70, 140});
    const int64_t depth = 8 * (1 + random() % size({8, 16, 32}));
    const int64_t width = 8 * (1 + random() % size({8, 16, 32}));
    int64_t keys = size({1, queries, 64, 129, 700, 1300});
    // The definition is slow.
    while (batch * heads * queries * keys * (depth + width) > 20'000'000) keys /= 2;

    NamedTensors inputs = {{"q", RandomReals({dtype, {batch, queries, heads, depth}}, 1)}};
    inputs["k"] = RandomReals({dtype, {size({1, batch}), groups, keys, depth}}, 2);
    inputs["v"] = RandomReals({dtype, {size({1, batch}), groups, keys, width}}, 3);
    const Shape mask = {size({1, batch}), size({1, heads}), size({1, queries}), keys};
    inputs["m"] = RandomReals({one_of({kF16, kBf16, kF32}), mask}, 4);
    std::string program = "y = f32(attention(transpose(q, [0, 2, 1, 3]), k, v[::-1, :, ::-1]";
    absl::StrAppend(&program, one_of({"", ", causal=True"}));
    absl::StrAppend(&program, one_of({"", "", ", mask=m", ", mask=m > 0"}));
    absl::StrAppend(&program, one_of({"", ", scale=1", ", scale=-0.5"}), "))");
    ExpectAttends(*usual_, program, inputs, AttentionTolerance(dtype));
  }
}

}  // namespace
}  // namespace halfpipe::cuda
