// Selection, transposes and column reductions at sizes that fill a GPU.
#include "bench/gpu/large_suite.h"
#include "gtest/gtest.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/testing/programs.h"

namespace halfpipe::cuda {
namespace {

using enum DType;

void ExpectSameResults(Device& device, Device& reference, absl::string_view program,
                       const NamedTensors& inputs) {
  const absl::StatusOr<NamedTensors> got = RunProgram(device, program, inputs);
  ASSERT_EQ(got.status(), absl::OkStatus()) << program;
  const NamedTensors want = RunProgram(reference, program, inputs).value();
  for (const auto& [name, tensor] : want) {
    EXPECT_EQ(FirstDifference(got->at(name), tensor), "") << name << " in " << program;
  }
}

TEST_P(LargeSuite, SelectionMatchesTheCpu) {
  const NamedTensors inputs = {{"x", RandomReals({kF32, {9'600'000}}, 1)}};
  const auto device = GetParam().open({});
  const auto cpu = MakeCpuDevice(4);
  for (const char* program :
       {"v, i = topk(x, 100)", "v, i = topk(x[1:], 1000)", "argmax(x)",
        "v, i = topk(floor(x * 9), 100)", "v, i = topk(arange(9000000), 1024)",
        "v, i = topk(reshape(x, [32, -1]), 100)", "v, i = topk(reshape(x, [1000, -1]), 10)",
        "v, i = topk(reshape(x, [-1, 64]), 4)"}) {
    ExpectSameResults(*device, *cpu, program, inputs);
  }
}

TEST_P(LargeSuite, TilesAndColumnsGiveTheBitsOfTheGeneralKernels) {
  const auto device = GetParam().open({});
  const auto general =
      GetParam().open({.switched_off = {FastPath::kTiledTranspose, FastPath::kColumnReduction}});
  for (const Shape& shape : {Shape{3001, 4100}, {100, 70'001}, {2'000'003, 5}}) {
    ExpectSameResults(*device, *general,
                      "t = x.T; s = sum(x, 0); p = softmax(x, 0); return t, s, p",
                      {{"x", RandomReals({kF32, shape}, 1)}});
  }
}

}  // namespace
}  // namespace halfpipe::cuda
