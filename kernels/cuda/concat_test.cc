// Concats on the fake GPU, which fails any access outside an allocation.
#include <array>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/lowering.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/runtime/run.h"
#include "kernels/runtime/testing/concat_cases.h"

namespace halfpipe::cuda {
namespace {

TEST(GpuConcats, GiveTheValuesOfACopyInEveryKindOfStep) {
  constexpr uint64_t kCases = 64;
  // So that seams fall inside and between bands, chunks, segments and slices.
  constexpr Tuning kTuning = {.band_transfer_bytes = 8 << 10,
                              .chunk_elements = 512,
                              .segment_length = 64,
                              .slice_depth = 64};
  const std::array gpus = {fake::OpenGpu(0), fake::OpenGpu(1, kTuning)};
  std::set<std::string> seams;
  for (uint64_t seed = 0; seed < kCases; ++seed) {
    const ConcatCase each = ConcatCase::Random(seed, {.exact = true});
    SCOPED_TRACE(testing::Message() << "seed " << seed << "\n" << each.Describe());
    const std::vector<Tensor> want = RunToEnd(*MakeCpuDevice(1), each.Copying()).value();
    const Job loading = each.Loading();
    seams.merge(SeamsIn(*loading.plan));
    for (const std::unique_ptr<Device>& gpu : gpus) {
      const absl::StatusOr<std::vector<Tensor>> got = RunToEnd(*gpu, loading);
      ASSERT_EQ(got.status(), absl::OkStatus());
      for (size_t index = 0; index < want.size(); ++index) {
        ASSERT_EQ(FirstDifference(got->at(index), want[index]), "");
      }
    }
  }
  EXPECT_EQ(seams, EveryKindOfSeam());
}

TEST(GpuConcats, NeedNoNewKernelWhenASeamMoves) {
  const auto sources = [](int64_t base, int64_t tail) {
    const NamedTensors inputs = {{"base", Tensor({DType::kF16, {base, 64}}, nullptr)},
                                 {"tail", Tensor({DType::kF32, {tail, 64}}, nullptr)}};
    const Job job = MakeJob("sum(concat([base, tail]), axis=1)", inputs).value();
    EXPECT_EQ(SeamsIn(*job.plan), std::set<std::string>{"reduction"});
    return Lower(*job.plan, FastPaths::Of(90))->sources;
  };
  EXPECT_EQ(sources(10'000, 3), sources(12'345, 777));
}

}  // namespace
}  // namespace halfpipe::cuda
