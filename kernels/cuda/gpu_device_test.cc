// The suites on three fake GPUs, and what the device moves, compiles and holds.
#include "kernels/cuda/gpu_device.h"

#include <algorithm>
#include <memory>

#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/cuda/lowering.h"
#include "kernels/cuda/testing/event_timer.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/fake_state.h"
#include "kernels/cuda/testing/kernel_suite.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/runtime/run.h"
#include "kernels/runtime/testing/device_suite.h"
#include "kernels/tensor/memory.h"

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
    ::testing::Values(DeviceUnderTest{"sm_90", [] { return fake::OpenGpu(0, kSmallTuning); }, 30,
                                      /*rounds_attention_weights=*/true},
                      DeviceUnderTest{"sm_75", [] { return fake::OpenGpu(1, kSmallTuning); }, 5},
                      DeviceUnderTest{"sm_80", [] { return fake::OpenGpu(2, kSmallTuning); }, 5,
                                      /*rounds_attention_weights=*/true}),
    ::testing::PrintToStringParamName());

KernelSuiteOptions OnFakeGpu(int ordinal, int random_programs) {
  const int architecture = fake::kArchitectures[ordinal];
  const auto open = [ordinal](Tuning tuning) {
    // The fake sees a kernel overrun a buffer only if that has an allocation of its own.
    if (tuning.packed_bytes == Tuning().packed_bytes) tuning.packed_bytes = 0;
    return fake::OpenGpu(ordinal, tuning);
  };
  return {.name = absl::StrCat("sm_", architecture),
          .open = open,
          .random_programs = random_programs,
          .fast_paths = FastPaths::Of(architecture)};
}

INSTANTIATE_TEST_SUITE_P(Fake, KernelSuite,
                         ::testing::Values(OnFakeGpu(0, 30), OnFakeGpu(1, 5), OnFakeGpu(2, 5)),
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

// A vector that changes at its end, as the server's store changes it, and a GPU that reads it.
class GrowingCopyTest : public ::testing::Test {
 protected:
  static constexpr int64_t kRow = 1024;
  static constexpr int64_t kRowBytes = kRow * sizeof(int32_t);

  void SetUp() override { fake::SetFaults({}); }
  void TearDown() override { fake::SetFaults({}); }

  void Append(int64_t rows) {
    const int64_t old_bytes = storage_->capacity_bytes();
    const int64_t bytes = old_bytes + rows * kRowBytes;
    if (!storage_->Grow(bytes)) {
      const std::shared_ptr<std::byte> larger = AllocateGrowableBytes(bytes).value();
      std::copy_n(storage_->OnHost()->data.get(), old_bytes, larger.get());
      storage_->MoveTo(larger, bytes);
    }
    std::memset(storage_->OnHost()->data.get() + old_bytes, ++mark_, bytes - old_bytes);
  }

  TensorHandle FirstRows(int64_t rows) const { return {{kI32, {rows, kRow}}, storage_}; }

  // Checks what the GPU reads, and returns how many rows it uploaded for that.
  int64_t Read(Device& gpu, int64_t rows) const {
    const int64_t before = fake::GetCounts().uploaded_bytes;
    constexpr absl::string_view kProgram = "max(t[:, ::100], axis=1)";
    const Tensor got = RunToEnd(gpu, JobFor(kProgram, {}, {{"t", FirstRows(rows)}})).value().at(0);
    const NamedTensors host = {{"t", FirstRows(rows).Host().value()}};
    EXPECT_EQ(FirstDifference(got, InterpretProgram(kProgram, host)->at("result")), "");
    return (fake::GetCounts().uploaded_bytes - before) / kRowBytes;
  }

  const std::shared_ptr<Storage> storage_ = std::make_shared<Storage>(nullptr, 0);
  int mark_ = 0;
};

TEST_F(GrowingCopyTest, OnlyNewRowsAreUploaded) {
  const auto gpu = fake::OpenGpu(1);
  const int64_t idle = gpu->memory().used_bytes;
  Append(8);
  EXPECT_EQ(Read(*gpu, 8), 8);
  int moves = 0;
  for (int64_t rows = 10; rows <= 80; rows += 2) {
    const std::shared_ptr<DeviceCopy> before = storage_->CopyOn(gpu.get());
    Append(2);
    EXPECT_EQ(Read(*gpu, rows), 2);
    EXPECT_EQ(Read(*gpu, rows - 3), 0);
    moves += storage_->CopyOn(gpu.get()) != before ? 1 : 0;
  }
  EXPECT_LT(moves, 10);
  EXPECT_LE(gpu->memory().used_bytes - idle, 100 * kRowBytes);
}

TEST_F(GrowingCopyTest, RowsThatReplaceDroppedOnesAreUploaded) {
  const auto gpu = fake::OpenGpu(1);
  Append(20);
  EXPECT_EQ(Read(*gpu, 20), 20);
  storage_->Truncate(15 * kRowBytes);
  Append(4);
  EXPECT_EQ(Read(*gpu, 19), 4);
}

TEST_F(GrowingCopyTest, OnlyOverwrittenRowsAreUploaded) {
  const auto gpu = fake::OpenGpu(1);
  const auto overwrite = [&](int64_t row) {
    std::memset(storage_->OnHost()->data.get() + row * kRowBytes, ++mark_, kRowBytes);
    storage_->MarkStale({{{row * kRowBytes, kRowBytes}}});
  };
  Append(40);
  EXPECT_EQ(Read(*gpu, 40), 40);
  Append(2);
  for (const int64_t row : {3, 41}) overwrite(row);
  EXPECT_EQ(Read(*gpu, 42), 3);
  // A shorter version leaves the rows beyond it for a longer one to upload.
  for (const int64_t row : {5, 38}) overwrite(row);
  EXPECT_EQ(Read(*gpu, 30), 1);
  EXPECT_EQ(Read(*gpu, 42), 12);
  // The list of stale rows does not grow for ever.
  for (int i = 0; i < 200; ++i) overwrite(7);
  EXPECT_EQ(Read(*gpu, 42), 42);
}

TEST_F(GrowingCopyTest, ACopyThatFillsTheGpuStillGrows) {
  const int64_t idle = fake::OpenGpu(1)->memory().used_bytes;
  fake::SetFaults({.memory_bytes = (idle + 110 * kRowBytes) / 9 * 10});
  const auto gpu = fake::OpenGpu(1);
  Append(80);
  EXPECT_EQ(Read(*gpu, 80), 80);
  Append(1);
  EXPECT_EQ(Read(*gpu, 81), 81);
  Append(1);
  EXPECT_EQ(Read(*gpu, 82), 1);
  Append(23);
  EXPECT_EQ(Read(*gpu, 105), 105);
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

// With one row, the shared factor is no broadcast, and looks like a value that is worth splitting.
TEST_F(GpuDeviceTest, ALongSumOfComputedValuesHasTheSameBitsInAnyBatch) {
  const NamedTensors inputs = {{"x", RandomReals({kF32, {2, 9000}}, 1)},
                               {"v", RandomReals({kF32, {9000, 3}}, 2)}};
  const auto first_row = [&](int rows) {
    const std::string text = absl::StrCat("sum(x[:", rows, "] * sum(v, axis=1), axis=1)");
    return RunProgram(*gpu_, text, inputs, Delivery::kKeep, {.large_elements = 1024})
        .value()
        .at("result")
        .ValueAt(0);
  };
  EXPECT_EQ(first_row(1), first_row(2));
}

TEST_F(GpuDeviceTest, NamesShapesAndConstantsAreNoPartOfAKernel) {
  const Job first = JobFor("secret * 12345", {{"secret", RandomIntegers({kF32, {678}}, 1)}});
  EXPECT_THAT(Lower(*first.plan, FastPaths::Of(90))->sources,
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

TEST_F(GpuDeviceTest, TheEventTimerEnclosesKernelsAndProductsButNoTransfer) {
  const Driver driver = WithEventTimer(fake::FakeDriver());
  const auto gpu = OpenGpuDevice(driver, 3, std::make_shared<Compiler>(driver, kMiB)).value();
  for (const char* program : {"x @ w.T", "x * 2"}) {
    ASSERT_TRUE(RunToEnd(*gpu, JobFor(program, inputs_, weights_)).ok());
    EXPECT_DOUBLE_EQ(TakeTimedSeconds().value(), 1e-3) << program;
  }
  EXPECT_EQ(TakeTimedSeconds().value(), 0);
}

}  // namespace
}  // namespace halfpipe::cuda
