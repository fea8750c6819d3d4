// Which calls flash attention takes, and what they cost. KernelSuite checks their results.
#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "gtest/gtest.h"
#include "kernels/cuda/steps/attention/flash_tiling.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/programs.h"

namespace halfpipe::cuda {
namespace {

using enum DType;

class FlashAttentionTest : public ::testing::Test {
 protected:
  ~FlashAttentionTest() override { fake::SetFaults({}); }

  // Two groups of three heads.
  static NamedTensors Heads(int64_t queries, int64_t keys, int64_t depth = 24, int64_t width = 16) {
    return {{"q", RandomReals({kF16, {6, queries, depth}}, 1)},
            {"k", RandomReals({kF16, {2, keys, depth}}, 2)},
            {"v", RandomReals({kF16, {2, keys, width}}, 3)}};
  }

  static fake::Counts Run(Device& gpu, const std::string& program, const NamedTensors& inputs) {
    fake::SetFaults({});
    const Tensor got = RunProgram(gpu, program, inputs).value().at("y");
    const Tensor want = InterpretProgram(program, inputs).value().at("y");
    for (int64_t i = 0; i < want.elements() && !HasFailure(); ++i) {
      EXPECT_NEAR(got.ValueAt(i), want.ValueAt(i), AttentionTolerance(kF16)) << program;
    }
    return fake::GetCounts();
  }
};

constexpr const char* kCausalHeads = "y = f32(attention(q, k, v, causal=True))";

TEST_F(FlashAttentionTest, ALongCausalPromptIsOneKernel) {
  for (const DType dtype : {kF16, kBf16}) {
    fake::SetFaults({.skips_kernels = true});
    const auto gpu = fake::OpenGpu(0);
    const std::string fill = absl::StrCat(DTypeName(dtype), "(zeros([4, 32, 4096, 128]))");
    const TensorHandle heads = RunAndKeep(*gpu, JobFor(fill, {})).value();
    const int64_t before = fake::GetCounts().launches;
    const Job job =
        JobFor("attention(q, k, v, causal=True)", {}, {{"q", heads}, {"k", heads}, {"v", heads}});
    EXPECT_EQ(RunAndKeep(*gpu, job).status(), absl::OkStatus());
    EXPECT_EQ(fake::GetCounts().launches - before, 1);
    EXPECT_EQ(fake::GetCounts().products, 0);
  }
}

TEST_F(FlashAttentionTest, ACacheOfAnyLengthIsOneLaunchOfTheSameKernel) {
  const auto gpu = fake::OpenGpu(0);
  const std::string program =
      "y = f32(attention(q, concat([k, new_k], axis=1), concat([v, new_v], axis=1)))";
  for (const int64_t length : {0, 15, 1000}) {
    NamedTensors inputs = Heads(2, length);
    inputs["new_k"] = RandomReals({kF16, {2, 1, 24}}, 4);
    inputs["new_v"] = RandomReals({kF16, {2, 1, 16}}, 5);
    const fake::Counts counts = Run(*gpu, program, inputs);
    EXPECT_EQ(counts.launches, 1);
    EXPECT_EQ(counts.products, 0);
    EXPECT_EQ(counts.modules_loaded, length == 0 ? 1 : 0);
  }
}

TEST_F(FlashAttentionTest, TheLoopOverKeysHasNoBankConflicts) {
  const auto gpu = fake::OpenGpu(0);
  for (const int64_t queries : {2, 11}) {
    const ptx::BankConflicts few = Run(*gpu, kCausalHeads, Heads(queries, 20)).bank_conflicts;
    const ptx::BankConflicts many = Run(*gpu, kCausalHeads, Heads(queries, 400)).bank_conflicts;
    EXPECT_EQ(many.ldmatrix, 0);
    EXPECT_EQ(many.cp_async, 0);
    EXPECT_EQ(many.stores, few.stores);
    EXPECT_EQ(many.loads, few.loads);
  }
}

TEST_F(FlashAttentionTest, EveryTilingFitsTheSmallestSharedMemory) {
  // That of sm_86, 89 and 120, less what aligning it may take.
  constexpr int kSharedBytes = (99 - 1) << 10;
  for (const MaskRows mask : {MaskRows::kNone, MaskRows::kShared, MaskRows::kOwn}) {
    for (int64_t depth = 8; depth <= 256; depth += 8) {
      for (int64_t width = 8; width <= 256; width += 8) {
        for (const int64_t rows : {1, 4096}) {
          ASSERT_LE(FlashTiling::For(rows, depth, width, mask).shared_bytes(), kSharedBytes)
              << rows << " rows of " << depth << " and " << width;
        }
      }
    }
  }
}

TEST_F(FlashAttentionTest, TheFakeCatchesAPlantedFault) {
  const NamedTensors inputs = Heads(2, 20);
  const Tensor want = InterpretProgram(kCausalHeads, inputs).value().at("y");
  for (const fake::PlantedFault& fault :
       {fake::PlantedFault{"AwaitCopies<kAhead - 1>();", ""},
        {"AwaitCopies<kAhead - 1>();\n      SyncBlock();", "AwaitCopies<kAhead - 1>();"},
        {"keys[0], keys[1]", "keys[1], keys[0]"}}) {
    fake::SetFaults({.planted = fault});
    const absl::StatusOr<NamedTensors> got = RunProgram(*fake::OpenGpu(0), kCausalHeads, inputs);
    bool is_right = got.ok();
    for (int64_t i = 0; is_right && i < want.elements(); ++i) {
      is_right = std::abs(got->at("y").ValueAt(i) - want.ValueAt(i)) <= AttentionTolerance(kF16);
    }
    EXPECT_FALSE(is_right) << fault.right;
    // A wrong result, or an error of the kernel's own rather than of its compile.
    EXPECT_EQ(got.ok(), fake::GetCounts().kernel_error.empty()) << got.status();
  }
}

TEST_F(FlashAttentionTest, LeavesWhatItCannotReadToProducts) {
  const auto gpu = fake::OpenGpu(0);
  NamedTensors inputs = Heads(2, 9, 16, 16);
  inputs["odd"] = RandomReals({kF16, {2, 9, 20}}, 4);
  inputs["wide"] = RandomReals({kF16, {2, 9, 32}}, 5);
  inputs["other"] = RandomReals({kBf16, {2, 9, 16}}, 6);
  inputs["by_key"] = RandomReals({kF16, {9, 2}}, 7);
  std::vector<std::string> spans(9);
  for (int key = 0; key < 9; ++key) {
    spans[key] = absl::StrCat(key % 2 == 0 ? "k" : "v", "[:, ", key, ":", key + 1, "]");
  }
  const std::string many_spans = absl::StrCat("concat([", absl::StrJoin(spans, ", "), "], axis=1)");
  for (const std::string& arguments :
       std::vector<std::string>{"k, f32(v)", "other, v", "odd[..., :16], v", "k, wide[..., 4:20]",
                                "wide[..., ::2], v", "k, v, mask=by_key.T", many_spans + ", v"}) {
    const std::string program = absl::StrCat("y = f32(attention(q, ", arguments, "))");
    EXPECT_GT(Run(*gpu, program, inputs).products, 0) << program;
  }
}

TEST_F(FlashAttentionTest, ProductsServeWhenItIsSwitchedOff) {
  const auto gpu = fake::OpenGpu(0, {.switched_off = {FastPath::kFlashAttention}});
  EXPECT_GT(Run(*gpu, kCausalHeads, Heads(2, 20)).products, 0);
}

}  // namespace
}  // namespace halfpipe::cuda
