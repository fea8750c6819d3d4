// Forces each strategy on shapes that would not pick it.
#include "kernels/cpu/matmul/strategy.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <cmath>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/substitute.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/matmul/product_tiles.h"
#include "kernels/runtime/run.h"
#include "kernels/runtime/testing/jobs.h"
#include "kernels/simd/matmul/microkernel.h"
#include "kernels/simd/testing.h"

namespace halfpipe::cpu {
namespace {

using enum DType;

const Tuning kPlain = {.strategy = "packed panels", .split_depth = false};
const Tuning kPairs = {.strategy = "packed panels of bf16 pairs"};

struct Outcome {
  std::string algorithm;
  Tensor result;
};

// The expression's last step is a product.
Outcome RunWith(const Tuning& tuning, const std::string& expression, const NamedTensors& inputs) {
  const Job job = MakeJob("y = " + expression, inputs).value();
  const std::unique_ptr<Device> device = MakeCpuDevice(2, tuning);
  return {device->Algorithms(*job.plan).back(), RunToEnd(*device, job).value().at(0)};
}

std::string ChosenFor(const std::string& expression, const InputTypes& types) {
  NamedTensors inputs;
  for (const auto& [name, type] : types) inputs[name] = Tensor(type, nullptr);
  return MakeCpuDevice(2)->Algorithms(*MakeJob("y = " + expression, inputs)->plan).back();
}

HP_TEST_ON_EVERY_TARGET(Strategies);

TEST_P(Strategies, AllGiveTheSameBitsWhereverTheyCanRun) {
  struct Sizes {
    int64_t count, m, n, k;
  };
  std::map<std::string, int> times_forced;
  std::minstd_rand random(1);
  for (const auto [count, m, n, k] : {Sizes{1, 1, 1, 50},
                                      {3, 2, 2, 37},
                                      {19, 1, 3, 5},
                                      {2, 9, 7, 11},
                                      {1, 3, 70, 45},
                                      {2, 29, 83, 70},
                                      {1, 300, 17, 33},
                                      {1, 2, 1, 3 * kChainDepth + 5},
                                      {1, 16, 17, kChainDepth + 3}}) {
    for (int layout = 0; layout < 4; ++layout) {
      const bool turn_a = layout % 2 == 0;
      const bool turn_b = layout / 2 == 0;
      const DType dtype = std::array{kBf16, kF16, kBf16, kF32}[random() % 4];
      const NamedTensors inputs = {
          {"a", RandomReals({dtype, turn_a ? Shape{count, k, m} : Shape{count, m, k}}, 1)},
          {"b", RandomReals({dtype, turn_b ? Shape{count, n, k} : Shape{count, k, n}}, 2)}};
      const std::string product =
          absl::StrCat("f32(a", turn_a ? ".mT" : "", " @ b", turn_b ? ".mT)" : ")");
      const Tensor expected = RunWith(kPlain, product, inputs).result;
      const std::string natural = RunWith({}, product, inputs).algorithm;
      for (const Strategy* strategy : AllStrategies()) {
        const bool splits = random() % 2 == 0;
        const Outcome forced = RunWith({strategy->name(), splits}, product, inputs);
        ASSERT_EQ(FirstDifference(forced.result, expected), "")
            << forced.algorithm << " on " << product << " of " << count << " x " << m << " x " << n
            << " x " << k << " " << DTypeName(dtype);
        const std::string wanted = "strategy: " + strategy->name();
        if (forced.algorithm == wanted + (splits ? ", split along K" : "") && natural != wanted) {
          ++times_forced[strategy->name()];
        }
      }
    }
  }
  const bool has_streaming_kernels = simd::BestMicrokernels().f32.along_rows[0] != nullptr;
  for (const Strategy* strategy : AllStrategies()) {
    if (strategy->name().starts_with("streaming") && !has_streaming_kernels) continue;
    if (strategy->name().starts_with("streaming interleaved")) continue;  // in layout_test.cc
    if (strategy == &Triangle()) continue;  // in the tests of symmetry
    EXPECT_GT(times_forced[strategy->name()], 0) << strategy->name();
  }
}

TEST_P(Strategies, AllGiveBytesTheBitsOfTheirFloats) {
  std::minstd_rand random(3);
  for (const auto [count, m, n, k] :
       {std::array<int64_t, 4>{19, 2, 2, 5}, {1, 3, 70, 150}, {1, 70, 1, 64}, {2, 29, 83, 70}}) {
    for (int layout = 0; layout < 4; ++layout) {
      const bool turn_a = layout % 2 == 0;
      const bool turn_b = layout / 2 == 0;
      const Shape a = turn_a ? Shape{count, k, m} : Shape{count, m, k};
      const Shape b = turn_b ? Shape{count, n, k} : Shape{count, k, n};
      const DType dtype = random() % 2 == 0 ? kU8 : kI8;
      const bool on_left = m > n || (m == n && turn_a);
      const NamedTensors inputs = {
          {on_left ? "a" : "b", RandomIntegers({dtype, on_left ? a : b}, 1, /*most=*/128)},
          {on_left ? "b" : "a", RandomReals({kF16, on_left ? b : a}, 2)}};
      NamedTensors widened = inputs;
      widened[on_left ? "a" : "b"] = RunWith({}, on_left ? "f16(a)" : "f16(b)", inputs).result;
      const std::string product =
          absl::StrCat("f32(f16(a)", turn_a ? ".mT" : "", " @ f16(b)", turn_b ? ".mT)" : ")");
      const Tensor expected = RunWith(kPlain, product, widened).result;
      for (const Strategy* strategy : AllStrategies()) {
        const Outcome forced = RunWith({strategy->name()}, product, inputs);
        ASSERT_EQ(FirstDifference(forced.result, expected), "")
            << forced.algorithm << " on " << product << " of " << m << " x " << n << " x " << k;
      }
    }
  }
}

TEST_P(Strategies, StationaryFeedsTheEpilogueStripByStrip) {
  const NamedTensors inputs = {{"a", RandomReals({kF16, {130, 70}}, 1)},
                               {"b", RandomReals({kF16, {235, 70}}, 2)}};
  for (const char* text : {"a @ b.T + b[:, 0] * a[:, :1]", "argmin(f32(a @ b.T), axis=1)",
                           "a[:, :64].T @ concat([a, a, a, a], axis=1) + 1", "b @ b.T + 1"}) {
    EXPECT_EQ(FirstDifference(RunWith({Stationary().name()}, text, inputs).result,
                              RunWith(kPlain, text, inputs).result),
              "")
        << text;
  }
}

// Widths around each length of vector, with each type of result and way to lay it out.
TEST_P(Strategies, StationaryStoresWhatTheTapeWould) {
  constexpr std::array kForms = {"$0($1)", "$0($1 + 1)",
                                 "concat([$0($1), $0(-a[..., :1])], axis=-1)"};
  std::minstd_rand random(2);
  for (const int64_t n : {1, 2, 3, 4, 5, 8, 9, 16, 17, 32, 40, 64, 65, 131, 700}) {
    for (const DType result : {kF16, kBf16, kF32}) {
      const int64_t count = random() % 2 == 0 && n < 700 ? 1 + random() % 40 : 1;
      const int64_t m = 1 + random() % (count > 1 ? 11 : 110);
      const int64_t k = 1 + random() % (count == 1 && random() % 2 == 0 ? 700 : 20);
      const DType dtype = std::array{kBf16, kF16, kF32}[random() % 3];
      const bool turn_a = random() % 3 == 0;
      const NamedTensors inputs = {
          {"x", RandomReals({dtype, turn_a ? Shape{count, k, m} : Shape{count, m, k}}, 1)},
          {"b", RandomReals({dtype, {count, k, 2 * n}}, 2)}};
      const std::string right =
          absl::Substitute(std::array{"b[..., :$0]", "b[0, ::-1, ::2]",
                                      "reshape(b, [2, -1, $1, $0])[1]"}[random() % 3],
                           n, k);
      const std::string program = absl::StrCat(
          "a = x", turn_a ? ".mT" : "",
          "\ny = ", absl::Substitute(kForms[random() % 3], DTypeName(result), "a @ " + right));
      const auto run = [&](const Tuning& tuning) {
        return RunProgram(*MakeCpuDevice(2, tuning), program, inputs).value().at("y");
      };
      ASSERT_EQ(FirstDifference(run({.strategy = "stationary right operand"}), run(kPlain)), "")
          << program << " of " << count << " x " << m << " x " << n << " x " << k << " "
          << DTypeName(dtype);
    }
  }
}

TEST_P(Strategies, SymmetryGivesTheBitsOfTheWholeProduct) {
  // Only the triangle depends on the instruction set.
  std::vector<Shape> shapes = {{1, 128, 32}, {3, 130, 45}};
  if (GetParam() == hwy::SupportedAndGeneratedTargets().front())
    shapes.insert(shapes.end(), {{1, 2 * kChainDepth + 9, 70}, {2, 190, 131}, {1, 300, 300}});
  for (const Shape& shape : shapes) {
    const Tensor x = RandomReals({kF16, shape}, 1);
    const NamedTensors inputs = {{"x", x}, {"copy", RandomReals(x.type(), 1)}};
    for (const char* form : {"x.mT @ $0", "f32(x.mT @ $0) + x[:, :1]"}) {
      const Tensor expected = RunWith(kPlain, absl::Substitute(form, "copy"), inputs).result;
      for (const bool splits : {false, true}) {
        if (!splits && shape[1] > kChainDepth) continue;
        const Outcome half =
            RunWith({Triangle().name(), splits}, absl::Substitute(form, "x"), inputs);
        EXPECT_THAT(half.algorithm, testing::HasSubstr(shape[2] > 128 ? "symmetric" : "triangle"));
        EXPECT_EQ(FirstDifference(half.result, expected), "") << form << " of " << shape[2];
      }
    }
  }
}

TEST(Symmetry, IsNotAssumedOfAStepThatSharesTheKernel) {
  for (const int64_t size : {40, 140}) {
    const NamedTensors inputs = {{"x", RandomReals({kF16, {128, size}}, 1)},
                                 {"z", RandomReals({kF16, {128, size}}, 2)}};
    const char* program = "first = x.T @ x; y = x.T @ z; last = z.T @ z; return first, y, last";
    EXPECT_EQ(FirstDifference(RunProgram(*MakeCpuDevice(2), program, inputs).value().at("y"),
                              RunWith({}, "x.T @ z", inputs).result),
              "");
  }
}

// Where subnormals are slow, packed panels multiply them in f64.
TEST(Strategy, SubnormalFactorsKeepTheirBits) {
  for (const DType dtype : {kBf16, kF32}) {
    const Tensor tiny =
        RunWith({}, "x * 2.0 ** -127", {{"x", RandomReals({dtype, {128, 260}}, 1)}}).result;
    const NamedTensors inputs = {{"a", tiny}, {"b", RandomReals({dtype, {260, 128}}, 2)}};
    const auto run = [&](const Tuning& tuning) {
      return RunProgram(*MakeCpuDevice(1, tuning), "y = f32(a @ b)", inputs).value().at("y");
    };
    EXPECT_EQ(FirstDifference(run(kPlain), run({.strategy = "stationary right operand"})), "");
  }
}

TEST_P(Strategies, PairsGiveBf16TheBitsOfF32) {
  std::minstd_rand random(4);
  for (int round = 0; round < 24; ++round) {
    const int64_t m = 13 + random() % 60;
    const int64_t n = 1 + random() % 140;
    const int64_t k = 1 + random() % (round % 3 == 0 ? 2500 : 70);
    const bool turn_a = round % 2 == 0;
    const bool turn_b = round % 4 < 2;
    const NamedTensors inputs = {
        {"a", RandomReals({kBf16, turn_a ? Shape{k, m} : Shape{m, k}}, 1)},
        {"b", RandomReals({kBf16, turn_b ? Shape{n, k} : Shape{k, n}}, 2)}};
    NamedTensors widened;
    for (const auto& [name, input] : inputs) {
      widened[name] = RunWith({}, "f32(x)", {{"x", input}}).result;
    }
    const std::string product =
        absl::StrCat("f32(a", turn_a ? ".T" : "", " @ b", turn_b ? ".T)" : ")");
    const Outcome paired = RunWith(kPairs, product, inputs);
    EXPECT_THAT(paired.algorithm, testing::HasSubstr("pairs"));
    EXPECT_EQ(FirstDifference(paired.result, RunWith({}, product, widened).result), "")
        << product << " of " << m << " x " << n << " x " << k;
  }
}

// The dot instruction, and its emulation, would flush these to zero.
TEST_P(Strategies, PairsKeepSubnormalFactorsAndSums) {
  const auto one_among_zeros = [](int64_t depth, int exponent) {
    const std::string expression = absl::Substitute(
        "bf16(where(arange(40)[:, None] * 1100 + arange(1100) == $0, 2.0 ** $1, 0))",
        39 * 1100 + depth, exponent);
    return RunWith({}, expression, {}).result;
  };
  for (const auto& [left, right] : {std::pair{-130, 10}, {10, -130}, {-70, -70}, {-56, -56}}) {
    for (const int64_t depth : {0, 1099}) {
      const Outcome paired =
          RunWith(kPairs, "f32(a @ b.T)",
                  {{"a", one_among_zeros(depth, left)}, {"b", one_among_zeros(depth, right)}});
      EXPECT_THAT(paired.algorithm, testing::HasSubstr("pairs"));
      EXPECT_EQ(paired.result.view<float>().back(), std::ldexp(1.0F, left + right))
          << left << " and " << right << " at " << depth;
    }
  }
}

TEST_P(Strategies, PairsKeepASubnormalThatCancellationLeaves) {
  const auto repeated = [](const char* pair) {
    const std::string expression =
        absl::StrCat("bf16(f32(", pair, ") * 2.0 ** -64 + f32(0 * arange(40))[:, None])");
    return RunWith({}, expression, {}).result;
  };
  const Outcome paired = RunWith(kPairs, "f32(a @ b.T)",
                                 {{"a", repeated("[129, -130]")}, {"b", repeated("[129, 128]")}});
  EXPECT_THAT(paired.algorithm, testing::HasSubstr("pairs"));
  EXPECT_EQ(paired.result.view<float>().back(), 0x1p-128F);
}

TEST(Strategy, FollowsFromTheShapeAndTheLayout) {
  if (simd::BestMicrokernels().lanes < 8) GTEST_SKIP() << "this CPU has no vectors of 8 floats";
  const InputTypes types = {{"w", {kF16, {4096, 1024}}},      {"x", {kF16, {512, 1024}}},
                            {"tiny", {kF16, {1000, 4, 4}}},   {"small", {kF16, {1000, 16, 16}}},
                            {"wide", {kF16, {128, 1 << 20}}}, {"v", {kF16, {1 << 20}}}};
  for (const auto& [expression, strategy] : std::map<std::string, std::string>{
           {"x @ w.T", "packed panels"},
           {"x[:2] @ w.T", "streaming columns"},
           {"topk(x[0] @ w.T, 5)[1]", "streaming columns"},
           {"x[:2, :512] @ x", "streaming rows"},
           {"f32(x[:32, :128] @ wide)", "streaming rows"},  // in bands of four rows
           {"w @ x[0]", "streaming columns, transposed"},
           {"tiny @ tiny.mT", "small batch across lanes"},
           {"tiny @ tiny", "stationary right operand"},
           {"small[:, :8] @ small[:, :2].mT", "small batch across lanes"},
           {"small[:, :8, :2] @ tiny[:, :2, :1]", "small batch across lanes"},
           {"small @ small", "stationary right operand"},
           {"w[:, :8] @ x[:8]", "stationary right operand"},
           {"x @ x.T", "packed panels, symmetric"},
           {"wide[:64] @ wide[:64].T", "upper triangle, split along K"},
           {"x @ x[::-1].T", "packed panels"},
           {"x[:, None] @ x[..., None]", "dot products across lanes"},
           {"v @ v", "dot products across lanes, split along K"}}) {
    EXPECT_EQ(ChosenFor(expression, types), "strategy: " + strategy) << expression;
  }
}

TEST(Strategy, AFasterCoreCanTakeMoreOfAProduct) {
  const Share share{.begin = 0, .end = 16, .workers = 2};
  EXPECT_GE(ProductTiles({16, 4096, 4096}, 4096, PanelTiling(), share).size(), 4 * share.workers);
  EXPECT_EQ(ProductTiles({16, 512, 256}, 256, PanelTiling(), share).size(), share.workers);
}

}  // namespace
}  // namespace halfpipe::cpu
