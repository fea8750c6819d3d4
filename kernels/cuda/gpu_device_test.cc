// The suites on two fake GPUs, and what the device moves, compiles and holds.
#include "kernels/cuda/gpu_device.h"

#include <memory>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cuda/lowering.h"
#include "kernels/cuda/testing/event_timer.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/kernel_suite.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/runtime/run.h"
#include "kernels/runtime/testing/device_suite.h"

namespace halfpipe::cuda {
namespace {

// The suite's tensors make several bands, on several streams.
constexpr Tuning kSmallTuning = {.staging_bytes = 6000,
                                 .band_transfer_bytes = 16 << 10,
                                 .band_scratch_bytes = 32 << 10,
                                 .chunk_elements = 4096,
                                 .segment_length = 4096};

INSTANTIATE_TEST_SUITE_P(
    Fake, DeviceSuite,
    ::testing::Values(DeviceUnderTest{"sm_90", [] { return fake::OpenGpu(0, kSmallTuning); }, 30},
                      DeviceUnderTest{"sm_75", [] { return fake::OpenGpu(1, kSmallTuning); }, 30}),
    ::testing::PrintToStringParamName());

INSTANTIATE_TEST_SUITE_P(
    Fake, KernelSuite,
    ::testing::Values(
        KernelSuiteOptions{"sm_90", [](const Tuning& sizes) { return fake::OpenGpu(0, sizes); },
                           30},
        KernelSuiteOptions{"sm_75", [](const Tuning& sizes) { return fake::OpenGpu(1, sizes); },
                           30}),
    ::testing::PrintToStringParamName());

using enum DType;
using ::testing::Not;

class GpuDeviceTest : public ::testing::Test {
 protected:
  static fake::Counts CountsOf(Device& device, const Job& job) {
    fake::SetFaults({});
    EXPECT_EQ(RunToEnd(device, job).status(), absl::OkStatus());
    return fake::GetCounts();
  }

  const std::unique_ptr<Device> gpu_ = fake::OpenGpu(1);
  const NamedTensors inputs_ = {{"x", RandomIntegers({kF16, {4, 64}}, 1)}};
  const Residents weights_ = {{"w", TensorHandle(RandomIntegers({kF16, {50, 64}}, 1))}};
};

TEST_F(GpuDeviceTest, AResidentTensorGoesUpOnceAndItsCopyDiesWithIt) {
  const int64_t idle = gpu_->memory().used_bytes;
  {
    const Job job =
        JobFor("x @ w.T", inputs_, {{"w", TensorHandle(RandomIntegers({kF16, {50, 64}}, 1))}});
    EXPECT_EQ(CountsOf(*gpu_, job).uploaded_bytes, 54 * 64 * 2);
    EXPECT_EQ(CountsOf(*gpu_, job).uploaded_bytes, 4 * 64 * 2);
    EXPECT_EQ(gpu_->memory().used_bytes, idle + 50 * 64 * 2);
  }
  EXPECT_EQ(gpu_->memory().used_bytes, idle);
}

TEST_F(GpuDeviceTest, AStoredResultStaysUntilAnotherDeviceNeedsIt) {
  fake::SetFaults({});
  const auto kept = RunAndKeep(*gpu_, JobFor("x @ w.T", inputs_, weights_)).value();
  EXPECT_EQ(fake::GetCounts().downloaded_bytes, 0);
  const Job job = JobFor("y * 2", {}, {{"y", kept}});
  EXPECT_EQ(CountsOf(*gpu_, job).uploaded_bytes, 0);
  EXPECT_FALSE(kept.storage()->on_host());

  const auto other = fake::OpenGpu(0);
  EXPECT_EQ(FirstDifference(RunToEnd(*other, job).value()[0],
                            InterpretProgram("f16(x @ w.T) * 2", inputs_,
                                             {{"w", weights_.at("w").Host().value()}})
                                ->at("result")),
            "");
}

TEST_F(GpuDeviceTest, AStoredResultOutlivesItsDevice) {
  const auto kept = RunAndKeep(*fake::OpenGpu(3), JobFor("arange(9) * 2", {})).value();
  EXPECT_EQ(kept.Host().value().ValueAt(8), 16);
}

TEST_F(GpuDeviceTest, FusedWorkIsOneLaunch) {
  for (const char* program : {"silu(x) * x + 1", "softmax(where(x > 0, x * 0.5, -inf))",
                              "layer_norm(x + x, x[0], x[1])", "gelu(x @ w.T + w[:, 0])"}) {
    EXPECT_EQ(CountsOf(*gpu_, JobFor(program, inputs_, weights_)).launches, 1) << program;
  }
  const fake::Counts plain = CountsOf(*gpu_, JobFor("x @ w.T", inputs_, weights_));
  EXPECT_EQ(plain.launches, 0);
  EXPECT_EQ(plain.products, 1);
}

TEST_F(GpuDeviceTest, NamesShapesAndConstantsAreNoPartOfAKernel) {
  const Job first = JobFor("secret * 12345", {{"secret", RandomIntegers({kF32, {678}}, 1)}});
  EXPECT_THAT(Lower(*first.plan)->sources,
              ::testing::ElementsAre(Not(::testing::ContainsRegex("secret|12345|678"))));
  EXPECT_EQ(CountsOf(*gpu_, first).modules_loaded, 1);
  EXPECT_EQ(
      CountsOf(*gpu_, JobFor("x * 7", {{"x", RandomIntegers({kF32, {3, 5}}, 1)}})).modules_loaded,
      0);
}

TEST_F(GpuDeviceTest, AKernelThatLeavesTheCacheStillRuns) {
  const auto gpu = fake::OpenGpu(3, {.kernel_cache_bytes = 1});
  EXPECT_EQ(DifferenceOn(*gpu, "v, i = topk(f32(x @ x.T) + 1, 2)", inputs_), "");
}

TEST_F(GpuDeviceTest, NeitherScoresNorAStreamedOutputAreHeldWhole) {
  const auto gpu = fake::OpenGpu(3, {.band_transfer_bytes = 16 << 10, .chunk_elements = 4096});
  const int64_t idle = gpu->memory().used_bytes;
  const NamedTensors inputs = {{"q", RandomIntegers({kF16, {64, 2}}, 1)},
                               {"c", RandomIntegers({kF16, {2048, 2}}, 1)}};
  for (const char* program : {"v, i = topk(f32(q @ c.T) * 2, 1)", "f32(c @ q.T) * 2"}) {
    EXPECT_LT(CountsOf(*gpu, JobFor(program, inputs)).peak_bytes - idle, 64 * 2048) << program;
  }
}

TEST_F(GpuDeviceTest, EstimatesCountCompilingTransfersAndMemory) {
  const auto seconds = [&](const Residents& residents) {
    return gpu_->EstimateJob(JobFor("w[:9] * 2", {}, residents)).seconds;
  };
  const Residents here = {{"w", TensorHandle(RandomIntegers({kF32, {1 << 18}}, 1))}};
  const Residents elsewhere = {{"w", TensorHandle(here.at("w").Host().value())}};
  const double cold = seconds(here);
  CountsOf(*gpu_, JobFor("w[:9] * 2", {}, here));
  const double compiled = seconds(elsewhere);
  EXPECT_GT(cold, compiled + 0.1);
  EXPECT_GT(compiled, seconds(here) + 1e-4);
  EXPECT_GT(gpu_->EstimateJob(JobFor("arange(2 ** 32)", {}, {}, Delivery::kKeep)).seconds, 1e6);
}

TEST_F(GpuDeviceTest, ARepeatedCallBecomesWorthCompiling) {
  const Job job = JobFor("x * 2", inputs_);
  const double first = gpu_->EstimateJob(job).seconds;
  EXPECT_EQ(gpu_->EstimateJob(job).seconds, first);
  for (int i = 0; i < 100; ++i) gpu_->NotePassedOver(job);
  EXPECT_LT(gpu_->EstimateJob(job).seconds, first / 50);
}

TEST_F(GpuDeviceTest, AnUploadIsSpreadOverTheMissesOfOneTensorOnOneGpu) {
  const auto other = fake::OpenGpu(3);
  const Tensor weights = RandomIntegers({kF32, {1 << 18}}, 1);
  Job job = JobFor("w[:9] * 2", {}, {{"w", TensorHandle(weights)}});
  CountsOf(*gpu_, job);
  CountsOf(*other, job);
  const double warm = gpu_->EstimateJob(job).seconds;
  const auto upload_on = [&](Device& gpu) { return gpu.EstimateJob(job).seconds - warm; };

  TensorHandle& value = job.arguments[0].handle;
  value = TensorHandle(weights);
  const double whole = upload_on(*gpu_);
  EXPECT_GT(whole, 1e-4);
  EXPECT_EQ(upload_on(*gpu_), whole);
  for (int jobs = 2; jobs < 100; ++jobs) {
    gpu_->NotePassedOver(job);
    EXPECT_NEAR(upload_on(*gpu_), whole / jobs, 1e-9);
  }
  EXPECT_NEAR(upload_on(*other), whole, 1e-9);

  CountsOf(*gpu_, job);
  ASSERT_TRUE(value.storage()->DropCopy(gpu_.get()));
  EXPECT_NEAR(upload_on(*gpu_), whole, 1e-9);
  value = TensorHandle(weights);
  EXPECT_NEAR(upload_on(*gpu_), whole, 1e-9);
}

TEST_F(GpuDeviceTest, TheEventTimerEnclosesKernelsAndProductsButNoUpload) {
  const Driver driver = WithEventTimer(fake::FakeDriver(), fake::QueuedBetween);
  const auto gpu = OpenGpuDevice(driver, 3, std::make_shared<Compiler>(driver, kMiB)).value();
  ASSERT_TRUE(RunAndKeep(*gpu, JobFor("x @ w.T", inputs_, weights_)).ok());
  ASSERT_TRUE(RunAndKeep(*gpu, JobFor("x * 2", inputs_)).ok());
  EXPECT_DOUBLE_EQ(TakeTimedSeconds().value(), 2e-3);
  EXPECT_EQ(TakeTimedSeconds().value(), 0);
}

}  // namespace
}  // namespace halfpipe::cuda
