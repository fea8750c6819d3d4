// The paths of scans, convolution and pooling that depend on the GPU, and not only on the program.
#include <string>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/programs.h"

namespace halfpipe::cuda {
namespace {

TEST(ScanStepTest, HasTheSameBitsWithAnyTeamAndChunks) {
  // Multiples of 2^40 cancel in every fourth sum, which then shows the rounding errors of f64.
  NamedTensors inputs = {{"x", RandomReals({DType::kF32, {17000, 3}}, 1)}};
  inputs =
      InterpretProgram("x = x + f32([1, 2, -3, 0])[arange(17000) % 4][:, None] * 2**40", inputs)
          .value();
  for (const char* program : {"cumsum(x, axis=0)", "cumsum(x[:, 1] * 2)"}) {
    const auto run = [&](const Tuning& tuning, int multiprocessors) {
      fake::SetFaults({.multiprocessors = multiprocessors});
      return RunProgram(*fake::OpenGpu(0, tuning), program, inputs).value().at("result");
    };
    const Tensor split = run({}, 100);
    EXPECT_EQ(FirstDifference(run({.threads_to_fill = 8}, 1), split), "") << program;
    EXPECT_EQ(FirstDifference(run({.chunk_elements = 100, .threads_to_fill = 64}, 1), split), "")
        << program;
  }
  fake::SetFaults({});
}

TEST(ConvStepTest, RefusesAnImageThatWouldHoldTheGpuForLong) {
  const auto gpu = fake::OpenGpu(0);
  const NamedTensors inputs = {{"x", RandomIntegers({DType::kF32, {1, 1, 1, 1}}, 1)}};
  for (const char* program : {"conv(x, broadcast_to(x, (1, 1, 8193, 8193)), padding=4096)",
                              "conv(x, broadcast_to(x, (1, 1, 4095, 4095)), padding=2600)"}) {
    EXPECT_EQ(RunProgram(*gpu, program, inputs).status().code(),
              absl::StatusCode::kResourceExhausted)
        << program;
  }
}

TEST(PoolStepTest, RunsATapeWithTooManyArgumentsForAnEpilogue) {
  NamedTensors inputs = {{"x", RandomIntegers({DType::kF32, {1, 1, 4, 16}}, 1, 50)}};
  std::string program = "y = max_pool(x, 3, 2, 1)\n";
  for (int i = 0; i < 100; ++i) {
    inputs.emplace(absl::StrCat("w", i), RandomIntegers({DType::kF32, {1, 1, 2, 8}}, i));
    if (i % 2 == 1) absl::StrAppend(&program, "y = fma(w", i - 1, ", w", i, ", y)\n");
  }
  const auto gpu = fake::OpenGpu(0, {.chunk_elements = 4});
  fake::SetFaults({});
  EXPECT_EQ(DifferenceOn(*gpu, program, inputs), "");
  EXPECT_EQ(fake::GetCounts().launches, 8);  // two for each half of a row
}

}  // namespace
}  // namespace halfpipe::cuda
