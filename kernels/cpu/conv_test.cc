// Convolutions give the same bits with either kind of lanes, however they are cut and stored.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "kernels/cpu/conv/conv_tiling.h"
#include "kernels/cpu/testing.h"
#include "kernels/runtime/run.h"
#include "kernels/runtime/testing/conv_cases.h"
#include "kernels/simd/testing.h"

namespace halfpipe::cpu {
namespace {

using enum DType;

constexpr std::array kConvStrategies = {"filters across lanes", "pixels across lanes"};

Tensor Convolve(const std::string& expression, const NamedTensors& inputs, const char* strategy,
                int threads = 2, int64_t interleaved_groups = 0) {
  Job job = MakeJob("y = " + expression, inputs).value();
  for (size_t id = 0; id < job.arguments.size(); ++id) {
    if (job.plan->bindings[id].name != "w" || interleaved_groups == 0) continue;
    const Tensor& w = inputs.at("w");
    job.arguments[id] = {Interleaved(w, w.elements() / w.shape()[0], interleaved_groups)};
  }
  return RunToEnd(*MakeCpuDevice(threads, {.strategy = strategy}), job).value().at(0);
}

HP_TEST_ON_EVERY_TARGET(Convolutions);

TEST_P(Convolutions, AreExactWithEitherLanesAndAnyStorage) {
  std::vector<ConvCase> cases = ConvCases();
  for (uint64_t seed = 100; seed < 140; ++seed) cases.push_back(RandomConvCase(seed));
  int turn = 0;
  for (const auto& [expression, x, w] : cases) {
    const DType dtype = std::array{kF32, kF16, kF32, kBf16}[++turn % 4];
    SCOPED_TRACE(absl::StrCat(expression, " on ", TensorType{dtype, x}.ToString(), " and ",
                              TensorType{dtype, w}.ToString()));
    const NamedTensors inputs = {{"x", RandomIntegers({dtype, x}, 1)},
                                 {"w", RandomIntegers({dtype, w}, 2)}};
    const Tensor expected = InterpretProgram("y = " + expression, inputs).value().at("y");
    for (const char* strategy : kConvStrategies) {
      for (const int64_t groups : {0, 1, 100}) {
        ASSERT_EQ(FirstDifference(Convolve(expression, inputs, strategy, 2, groups), expected), "")
            << strategy << ", " << groups << " groups interleaved";
      }
    }
  }
}

TEST_P(Convolutions, RoundAlikeHoweverTheyAreCut) {
  for (const auto& [options, x, w] : std::vector<ConvCase>{
           {"padding=1", {3, 80, 9, 10}, {80, 80, 3, 3}},
           {"padding=1, stride=2", {2, 500, 5, 5}, {20, 500, 3, 3}},
           {"padding=2, groups=40", {2, 40, 70, 70}, {40, 1, 5, 5}},
           {"stride=2", {2, 4, 12000}, {32, 4, 3}},
       }) {
    SCOPED_TRACE(options);
    const NamedTensors inputs = {{"x", RandomReals({kF32, x}, 1)},
                                 {"w", RandomReals({kF32, w}, 2)}};
    const std::string whole = "conv(x, w, " + options + ")";
    const Tensor expected = Convolve(whole, inputs, kConvStrategies[0], 1);
    EXPECT_EQ(FirstDifference(Convolve(whole, inputs, kConvStrategies[0], 7, 100), expected), "");
    EXPECT_EQ(FirstDifference(Convolve(whole, inputs, kConvStrategies[1], 3), expected), "");
    const Tensor alone = Convolve("conv(x[:1], w, " + options + ")", inputs, "");
    EXPECT_EQ(FirstDifference(alone, expected.Slice(0, alone.shape())), "");
  }
}

// Every product underflows to -0, and one with the padding is 0.
TEST_P(Convolutions, GiveZeroOneSignWhetherOrNotTheySkipThePadding) {
  const std::string tiny = "conv(x * 0 - 1e-30, w * 0 + 1e-30, padding=1)";
  const NamedTensors inputs = {{"x", RandomReals({kF32, {1, 2, 8, 8}}, 1)},
                               {"w", RandomReals({kF32, {16, 2, 3, 3}}, 2)}};
  for (const char* strategy : kConvStrategies) {
    EXPECT_EQ(Convolve("sum(1 / " + tiny + " > 0)", inputs, strategy).ValueAt(0), 16 * 8 * 8);
  }
}

TEST(Convolution, CutsALargeWindowIntoChainsAndPasses) {
  for (const auto& [x, w] : std::vector<std::pair<Shape, Shape>>{{{2, 2, 5003}, {2, 2, 5000}},
                                                                 {{1, 1, 71, 72}, {3, 1, 70, 70}},
                                                                 {{2, 70000, 2}, {2, 70000, 1}}}) {
    const NamedTensors inputs = {{"x", RandomIntegers({kF16, x}, 1)},
                                 {"w", RandomIntegers({kF16, w}, 2)}};
    const Tensor expected = InterpretProgram("y = f32(conv(x, w))", inputs).value().at("y");
    for (const char* strategy : kConvStrategies) {
      EXPECT_EQ(FirstDifference(Convolve("f32(conv(x, w))", inputs, strategy), expected), "");
    }
  }
}

TEST(Convolution, KeepsGrowingPastTwoToTheTwentyFour) {
  EXPECT_EQ(Compute("conv(ones([1, 5000, 4000]), ones([1, 5000, 4000]))").ValueAt(0), 2e7);
}

TEST(Convolution, ChoosesItsLanesAndSharesOneImageAmongWorkers) {
  const SlidingWindow window{.size = {3, 3}, .padding = {1, 1}};
  const ConvTiling deep({window, 1, 512, 512, {7, 7}, {7, 7}}, 0, std::nullopt);
  EXPECT_EQ(deep.lanes(), ConvLanes::kFilters);
  const ConvTiling depthwise({window, 96, 1, 1, {56, 56}, {56, 56}}, 0, std::nullopt);
  EXPECT_EQ(depthwise.lanes(), ConvLanes::kPixels);
  for (const int workers : {2, 8}) {
    EXPECT_GE(deep.Cut(1, workers).size(), workers);
    EXPECT_GE(depthwise.Cut(1, workers).size(), workers);
  }
}

TEST(Convolution, InterleavesResidentFilters) {
  const NamedTensors inputs = {{"x", RandomReals({kF32, {1, 32, 6, 6}}, 1)},
                               {"w", RandomReals({kF32, {64, 32, 3, 3}}, 2)}};
  Job job = MakeJob("conv(x, w)", inputs).value();
  const int id = job.plan->bindings[0].name == "w" ? 0 : 1;
  job.arguments[id] = {Interleaved(inputs.at("w"), 288, 0), /*resident=*/true};
  for (int call = 0; call < 3; ++call) {
    EXPECT_EQ(FirstDifference(RunToEnd(*MakeCpuDevice(2), job).value().at(0),
                              Compute("conv(x, w)", inputs)),
              "");
  }
  EXPECT_EQ(job.arguments[id].handle.storage()->OnHost()->interleaving.groups, 4);
}

}  // namespace
}  // namespace halfpipe::cpu
