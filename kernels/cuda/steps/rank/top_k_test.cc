// How many kernels a top-k takes, and which inputs reach its rare paths.
#include <cstdint>
#include <map>
#include <string>

#include "gtest/gtest.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/runtime/run.h"

namespace halfpipe::cuda {
namespace {

class TopKLaunchTest : public ::testing::Test {
 protected:
  void SetUp() override { fake::SetFaults(faults_); }
  void TearDown() override { fake::SetFaults({}); }

  // The kernels of `program`, when each resident is the result of a program of its own.
  int64_t KernelsOf(absl::string_view program, const std::map<std::string, std::string>& makers) {
    const auto gpu = fake::OpenGpu(0);
    Residents residents;
    for (const auto& [name, maker] : makers) {
      residents.emplace(name, RunAndKeep(*gpu, JobFor(maker, {})).value());
    }
    fake::SetFaults(faults_);
    EXPECT_EQ(RunToEnd(*gpu, JobFor(program, {}, residents)).status(), absl::OkStatus());
    const fake::Counts counts = fake::GetCounts();
    EXPECT_GT(counts.launches, 0);
    return counts.launches + counts.products;
  }

  const fake::Faults faults_ = {.memory_bytes = int64_t{64} << 30, .skips_kernels = true};
};

TEST_F(TopKLaunchTest, ASearchOfTenMillionRowsTakesAtMost40) {
  EXPECT_LE(KernelsOf("scores, ids = topk(f32(q @ corpus.T), 100)",
                      {{"q", "f16(ones([1, 384]))"}, {"corpus", "f16(ones([10000000, 384]))"}}),
            40);
}

TEST_F(TopKLaunchTest, StoredScoresAreReadInPlace) {
  EXPECT_EQ(KernelsOf("argmax(x, -1)", {{"x", "f16(ones([1, 49152]))"}}), 1);
  EXPECT_EQ(KernelsOf("v, i = topk(x, 50)", {{"x", "f32(ones([8, 150000]))"}}), 2);
  EXPECT_EQ(KernelsOf("v, i = topk(x, 4)", {{"x", "bf16(ones([100000, 64]))"}}), 1);
}

// Seven threads in 16 have all the high scores, so an eighth maximum is a poor threshold.
TEST(SelectionTest, ChoosesAgainWhenMoreKeysPassThanFit) {
  constexpr absl::string_view kProgram =
      "i = arange(5000); v, p = topk(where(i % 128 < 56, i, -i), 8)";
  EXPECT_EQ(DifferenceOn(*fake::OpenGpu(0), kProgram), "");
  fake::SetFaults({.planted = {"if (count <= arguments_.capacity) break;", "break;"}});
  EXPECT_NE(DifferenceOn(*fake::OpenGpu(0), kProgram), "");
  fake::SetFaults({});
}

}  // namespace
}  // namespace halfpipe::cuda
