// What attention on a GPU compiles and holds. DeviceSuite compares it with its definition.
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/kernel_suite.h"
#include "kernels/cuda/testing/programs.h"

namespace halfpipe::cuda {
namespace {

constexpr const char* kCausal = "y = f32(attention(q, k, v, causal=True))";

NamedTensors AttentionInputs(int64_t queries, int64_t keys, int64_t features = 4) {
  return {{"q", RandomReals({DType::kF16, {2, queries, features}}, 1)},
          {"k", RandomReals({DType::kF16, {2, keys, features}}, 2)},
          {"v", RandomReals({DType::kF16, {2, keys, features}}, 3)}};
}

class GpuAttentionTest : public ::testing::Test {
 protected:
  ~GpuAttentionTest() override { fake::SetFaults({}); }

  static fake::Counts RunAndCheck(Device& gpu, const std::string& program,
                                  const NamedTensors& inputs, const fake::Faults& faults = {}) {
    fake::SetFaults(faults);
    const Tensor got = RunProgram(gpu, program, inputs).value().at("y");
    const Tensor want = InterpretProgram(program, inputs).value().at("y");
    for (int64_t i = 0; i < want.elements(); ++i) {
      EXPECT_NEAR(got.ValueAt(i), want.ValueAt(i), 1e-5) << "element " << i;
      if (HasFailure()) break;
    }
    return fake::GetCounts();
  }
};

TEST_F(GpuAttentionTest, WorksInTinyChunksAndWithoutHalfProducts) {
  const auto gpu = fake::OpenGpu(1, kTinyTuning);
  RunAndCheck(*gpu, kCausal, AttentionInputs(11, 90, 45));
  RunAndCheck(*gpu, kCausal, AttentionInputs(11, 90, 45), {.refuses_half_products = true});
}

TEST_F(GpuAttentionTest, ANewSizeNeedsNoNewKernel) {
  const auto gpu = fake::OpenGpu(0, {.chunk_elements = 4096});
  EXPECT_GT(RunAndCheck(*gpu, kCausal, AttentionInputs(5, 9)).modules_loaded, 0);
  EXPECT_EQ(RunAndCheck(*gpu, kCausal, AttentionInputs(70, 333)).modules_loaded, 0);
}

TEST_F(GpuAttentionTest, HoldsNoMatrixOfScoresAndSkipsHiddenChunks) {
  constexpr int64_t kTokens = 256;
  const auto gpu = fake::OpenGpu(0, {.chunk_elements = 2048});
  const NamedTensors inputs = AttentionInputs(kTokens, kTokens);
  // Most of the peak is the streams' workspace.
  const fake::Counts small = RunAndCheck(*gpu, kCausal, AttentionInputs(2, 2));
  const fake::Counts full = RunAndCheck(*gpu, "y = f32(attention(q, k, v))", inputs);
  const fake::Counts causal = RunAndCheck(*gpu, kCausal, inputs);
  EXPECT_LT(full.peak_bytes - small.peak_bytes, kTokens * kTokens * SizeOf(DType::kF32) / 2);
  EXPECT_LT(causal.products, full.products * 2 / 3);
}

}  // namespace
}  // namespace halfpipe::cuda
