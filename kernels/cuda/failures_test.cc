// Whatever fails, a result is right or is an error, and nothing leaks: the fake checks that.
#include <memory>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cpu/cpu_device.h"
#include "kernels/cuda/self_check.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/kernel_suite.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/runtime/run.h"

namespace halfpipe::cuda {
namespace {

using enum DType;
using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

// Its streams are small, so it opens quickly and leaves its memory to the tensors.
constexpr int kTuring = 1;

class FailuresTest : public ::testing::Test {
 protected:
  void SetUp() override { fake::SetFaults({}); }
  void TearDown() override { fake::SetFaults({}); }

  // Has room for `bytes` of tensors.
  static std::unique_ptr<Device> OpenWithRoomFor(int64_t bytes) {
    const int64_t idle = fake::OpenGpu(kTuring)->memory().used_bytes;
    fake::SetFaults({.memory_bytes = (idle + bytes) / 9 * 10});
    return fake::OpenGpu(kTuring);
  }

  static TensorHandle Mebibyte() { return TensorHandle(RandomIntegers({kF32, {kMiB / 4}}, 1)); }

  static absl::Status Read(Device& gpu, const TensorHandle& value) {
    return RunToEnd(gpu, JobFor("w[:9] + 1", {}, {{"w", value}})).status();
  }
};

TEST_F(FailuresTest, AnyCallOfAJobMayFail) {
  constexpr absl::string_view kProgram =
      "h = tanh(f16(t[ids] @ t.T)); v, i = topk(h, 2); s = sum(t); return v, i, s";
  const NamedTensors inputs = {{"t", RandomIntegers({kF16, {5, 14}}, 1)},
                               {"ids", RandomIntegers({kI32, {3}}, 1)}};
  const Tuning tuning = {
      .streams = 1, .staging_bytes = 64 << 10, .segment_length = 40, .packed_bytes = 100};
  const NamedTensors want = InterpretProgram(kProgram, inputs).value();
  const Job job = JobFor(kProgram, inputs);

  for (const CUresult error :
       {CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_INVALID_VALUE}) {
    for (int64_t call = 0;; ++call) {
      SCOPED_TRACE(testing::Message() << "error " << error << " in call " << call);
      fake::SetFaults({});
      const auto gpu = fake::OpenGpu(kTuring, tuning);
      fake::SetFaults({.calls_until_error = call, .error = error});
      absl::StatusOr<std::vector<Tensor>> got = RunToEnd(*gpu, job);
      if (fake::GetCounts().fallible_calls <= call) {
        EXPECT_GT(call, 25);
        break;
      }
      ASSERT_FALSE(got.ok());
      EXPECT_EQ(absl::IsUnavailable(got.status()), !gpu->health().ok()) << got.status();
      ASSERT_FALSE(error == CUDA_ERROR_ILLEGAL_ADDRESS && gpu->health().ok());
      if (!gpu->health().ok()) continue;
      EXPECT_EQ(absl::IsResourceExhausted(got.status()), error == CUDA_ERROR_OUT_OF_MEMORY);

      got = RunToEnd(*gpu, job);
      ASSERT_EQ(got.status(), absl::OkStatus());
      for (size_t i = 0; i < want.size(); ++i) {
        EXPECT_EQ(FirstDifference((*got)[i], want.at(job.plan->outputs[i].name)), "");
      }
    }
  }
}

TEST_F(FailuresTest, AnyCallMayFailWhileOpening) {
  for (int64_t call = 0;; ++call) {
    fake::SetFaults({.calls_until_error = call, .error = CUDA_ERROR_OUT_OF_MEMORY});
    const auto gpu = fake::TryOpenGpu(kTuring, {.streams = 1});
    ASSERT_EQ(gpu.ok(), fake::GetCounts().fallible_calls <= call);
    if (gpu.ok()) break;
  }
}

TEST_F(FailuresTest, DropsTheLeastRecentlyUsedCopyWhenMemoryRunsOut) {
  const auto gpu = OpenWithRoomFor(5 * kMiB / 2);
  const std::vector values = {Mebibyte(), Mebibyte(), Mebibyte()};
  for (const int i : {0, 1, 0, 2}) ASSERT_EQ(Read(*gpu, values[i]), absl::OkStatus());
  EXPECT_NE(values[0].storage()->CopyOn(gpu.get()), nullptr);
  EXPECT_EQ(values[1].storage()->CopyOn(gpu.get()), nullptr);
  EXPECT_NE(values[2].storage()->CopyOn(gpu.get()), nullptr);
}

TEST_F(FailuresTest, DropsCopiesWhenAnotherProcessTakesTheMemory) {
  const auto gpu = fake::OpenGpu(kTuring);
  const std::vector values = {Mebibyte(), Mebibyte()};
  ASSERT_EQ(Read(*gpu, values[0]), absl::OkStatus());
  fake::SetFaults(
      {.stolen_bytes = fake::Faults().memory_bytes - gpu->memory().used_bytes - kMiB / 2});
  EXPECT_EQ(Read(*gpu, values[1]), absl::OkStatus());
  EXPECT_EQ(values[0].storage()->CopyOn(gpu.get()), nullptr);
}

TEST_F(FailuresTest, NeverDropsATensorsOnlyCopy) {
  const auto gpu = OpenWithRoomFor(3 * kMiB / 2);
  const auto kept = RunAndKeep(*gpu, JobFor("arange(2 ** 17)", {})).value();
  const absl::Status status = Read(*gpu, Mebibyte());
  EXPECT_TRUE(absl::IsResourceExhausted(status)) << status;
  EXPECT_THAT(status.ToString(), HasSubstr("cuda:1 has no memory for 1 MiB more"));

  EXPECT_EQ(kept.Host().value().ValueAt(99'999), 99'999);
  // It is now only a cache.
  EXPECT_EQ(Read(*gpu, Mebibyte()), absl::OkStatus());
}

TEST_F(FailuresTest, ALostGpuTakesOnlyWhatLivedThereAlone) {
  const auto lost = fake::OpenGpu(kTuring);
  const auto other = fake::OpenGpu(3);
  const auto weight = Mebibyte();
  const auto kept = RunAndKeep(*lost, JobFor("w[:99] * 2", {}, {{"w", weight}})).value();
  fake::Poison(kTuring);

  EXPECT_TRUE(absl::IsUnavailable(Read(*lost, weight)));
  EXPECT_THAT(lost->health().ToString(), AllOf(HasSubstr("cuda:1 is lost"), HasSubstr("700")));
  EXPECT_TRUE(absl::IsDataLoss(kept.Host().status()));
  EXPECT_TRUE(absl::IsDataLoss(Read(*other, kept)));
  EXPECT_EQ(Read(*other, weight), absl::OkStatus());
}

TEST_F(FailuresTest, MultipliesInF32WhenCublasHasNoAlgorithm) {
  fake::SetFaults({.refuses_half_products = true});
  const NamedTensors inputs = {{"a", RandomIntegers({kF16, {2, 21, 13}}, 1)}};
  const auto gpu = fake::OpenGpu(kTuring, kTinyTuning);
  EXPECT_EQ(DifferenceOn(*gpu, "a @ a.mT", inputs), "");
  EXPECT_EQ(DifferenceOn(*gpu, "v, i = topk(f32(a @ a.mT), 2)", inputs), "");
}

TEST_F(FailuresTest, AGpuThatFailsItsSelfCheckIsLeftOut) {
  fake::SetFaults({.gpu_count = 3, .tf32_gpu = 1});
  const CudaDevices found = OpenCheckedDevices(fake::FakeDriver(), *MakeCpuDevice(1));
  ASSERT_EQ(found.devices.size(), 2);
  EXPECT_EQ(found.devices[1]->description().name, "cuda:2");
  EXPECT_EQ(found.devices[1]->description().model, "Fake GPU 2");
  EXPECT_THAT(
      found.problems,
      ElementsAre(HasSubstr("cuda:1 is left out: its self-check failed: in an f32 product")));
  EXPECT_EQ(found.warnings, std::vector<std::string>());
}

TEST_F(FailuresTest, ExactComparisonsSeeTheSignOfZero) {
  EXPECT_FALSE(Agrees(0.0, -0.0, std::nullopt));
  EXPECT_TRUE(Agrees(-0.0, -0.0, std::nullopt));
  EXPECT_TRUE(Agrees(0.0, -0.0, 0));
  const auto half = [](double value) {
    return Tensor::FromValues({kF16, {1}}, std::vector{value}).value();
  };
  EXPECT_NE(FirstSignedDifference(half(0.0), half(-0.0)), "");
  EXPECT_EQ(FirstSignedDifference(half(-0.0), half(-0.0)), "");
}

TEST_F(FailuresTest, SaysWhyThereIsNoGpu) {
  const auto cpu = MakeCpuDevice(1);
  fake::SetFaults({.gpu_count = 0});
  EXPECT_THAT(OpenCheckedDevices(fake::FakeDriver(), *cpu).problems,
              ElementsAre(HasSubstr("CUDA_ERROR_NO_DEVICE")));
  fake::SetFaults({.driver_version = 11080});
  EXPECT_THAT(OpenCheckedDevices(fake::FakeDriver(), *cpu).problems,
              ElementsAre(HasSubstr("the NVIDIA driver is for CUDA 11")));
}

}  // namespace
}  // namespace halfpipe::cuda
