// What a repeated plan costs in launches, waits and memory, and what happens when that runs out.
#include <algorithm>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "gtest/gtest.h"
#include "kernels/base/status_macros.h"
#include "kernels/cuda/driver/gpu.h"
#include "kernels/cuda/lowering.h"
#include "kernels/cuda/testing/chain_program.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/runtime/execution.h"
#include "kernels/runtime/run.h"

namespace halfpipe::cuda {
namespace {

using enum DType;

// Its streams are small, so it opens quickly.
constexpr int kTuring = 1;

class ReplayTest : public ::testing::Test {
 protected:
  void SetUp() override { fake::SetFaults({}); }
  void TearDown() override { fake::SetFaults({}); }

  fake::Counts Run(Device& gpu, ChainProgram& chain, int64_t rows) {
    fake::SetFaults({});
    EXPECT_EQ(chain.Check(gpu, ChainProgram::Inputs(rows, ++seed_)), absl::OkStatus());
    return fake::GetCounts();
  }

  // Its block has a little over 256 KiB, for the input.
  static Job WithTemporary() {
    return JobFor("x[:9] + 1", {{"x", RandomIntegers({kF32, {1 << 16}}, 1)}});
  }

  uint64_t seed_ = 0;
};

TEST_F(ReplayTest, TheSecondJobMakesGraphsAndLaterOnesOnlyLaunchThem) {
  const auto gpu = fake::OpenGpu(kTuring);
  ChainProgram chain(40);
  const fake::Counts first = Run(*gpu, chain, 9);
  EXPECT_GT(first.launches, 40);
  EXPECT_EQ(first.graphs_made, 0);
  const fake::Counts second = Run(*gpu, chain, 9);
  EXPECT_GT(second.graphs_made, 1);

  const fake::Counts third = Run(*gpu, chain, 9);
  EXPECT_EQ(third.launches, first.launches);
  EXPECT_GT(third.launches_in_graphs, 40);
  EXPECT_EQ(third.graph_launches, second.graphs_made);
  EXPECT_EQ(third.graphs_made + third.nodes_patched + third.allocations, 0);
  // Two uploads, the gather's fault and the result all ride in it.
  EXPECT_EQ(third.waits, 1);
  EXPECT_EQ(third.spinning_waits, 0);
}

TEST_F(ReplayTest, OtherSizesPatchTheSameGraphs) {
  const auto gpu = fake::OpenGpu(kTuring);
  ChainProgram chain(40);
  for (int i = 0; i < 2; ++i) Run(*gpu, chain, 200);
  int64_t allocations = 0;
  for (int64_t rows = 201; rows < 220; ++rows) {
    const fake::Counts counts = Run(*gpu, chain, rows);
    EXPECT_EQ(counts.graphs_made, 0);
    EXPECT_GT(counts.nodes_patched, 40);
    allocations += counts.allocations;
  }
  EXPECT_LE(allocations, 1);
}

TEST_F(ReplayTest, GraphsCanBeSwitchedOff) {
  const auto gpu = fake::OpenGpu(kTuring, {.graphs = false});
  ChainProgram chain(8);
  for (int i = 0; i < 3; ++i) EXPECT_EQ(Run(*gpu, chain, 9).graph_launches, 0);
}

TEST_F(ReplayTest, AJobWithMoreLaunchesThanFitKeepsTheGraphsThatDo) {
  const auto gpu = fake::OpenGpu(kTuring);
  const Job job = ChainProgram(4200).JobOn(ChainProgram::Inputs(9, 0));
  for (int repeat = 0; repeat < 4; ++repeat) {
    fake::SetFaults({.skips_kernels = true});
    ASSERT_TRUE(RunToEnd(*gpu, job).ok());
    const fake::Counts counts = fake::GetCounts();
    EXPECT_EQ(counts.graphs_made > 0, repeat == 1);
    EXPECT_EQ(counts.launches_in_graphs > 3900, repeat > 0);
    EXPECT_LE(counts.launches_in_graphs, 4096);
  }
}

TEST_F(ReplayTest, AnyCallMayFailWhileAGraphIsMadeOrPatched) {
  ChainProgram chain(5);
  for (const int earlier_jobs : {1, 2}) {
    for (const CUresult error :
         {CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_ILLEGAL_ADDRESS, CUDA_ERROR_INVALID_VALUE}) {
      int survived = 0;
      for (int64_t call = 0; !HasFailure(); ++call) {
        SCOPED_TRACE(testing::Message() << "error " << error << " in call " << call);
        fake::SetFaults({});
        const auto gpu = fake::OpenGpu(
            kTuring, {.streams = 1, .staging_bytes = 64 << 10, .packed_bytes = 64 << 10});
        for (int i = 0; i < earlier_jobs; ++i) Run(*gpu, chain, 10);
        fake::SetFaults({.calls_until_error = call, .error = error});
        const absl::Status status = chain.Check(*gpu, ChainProgram::Inputs(9, ++seed_));
        if (fake::GetCounts().fallible_calls <= call) {
          EXPECT_GT(fake::GetCounts().graph_launches, 0);
          break;
        }
        ASSERT_FALSE(absl::IsDataLoss(status)) << status;
        EXPECT_EQ(absl::IsUnavailable(status), !gpu->health().ok()) << status;
        survived += status.ok() ? 1 : 0;
        if (!gpu->health().ok()) continue;
        EXPECT_GT(Run(*gpu, chain, 9).graph_launches, 0);
      }
      // With no memory for a graph, the kernels are launched one by one.
      EXPECT_EQ(survived > 0, error == CUDA_ERROR_OUT_OF_MEMORY);
    }
  }
}

TEST_F(ReplayTest, AJobOfMuchWorkCanBeCancelledBetweenFlights) {
  const auto gpu = fake::OpenGpu(kTuring, {.band_work = 10 << 20});
  ChainProgram chain(40);
  const fake::Counts whole = Run(*gpu, chain, 9);
  EXPECT_GT(whole.waits, 3);
  EXPECT_LT(whole.waits, whole.launches / 4);

  fake::SetFaults({});
  Execution execution(*gpu, chain.JobOn(ChainProgram::Inputs(9, 0)), {});
  while (fake::GetCounts().launches == 0) ASSERT_EQ(execution.RunTile(0), TileResult::kRan);
  execution.Cancel(absl::CancelledError());
  EXPECT_EQ(execution.RunTile(0), TileResult::kFinished);
  EXPECT_LE(fake::GetCounts().launches, 10);
}

TEST_F(ReplayTest, AFlightDoesNotRunAheadOfAnArrivingInput) {
  const auto gpu = fake::OpenGpu(kTuring);
  Tensor late = Tensor::Allocate({kI64, {4}}).value();
  std::fill_n(late.mutable_data(), late.bytes(), std::byte{0});
  constexpr absl::string_view kProgram = R"(
def spread(t):
    return t + max(t[::-1], axis=-1, keepdims=True)
spread(spread(reshape(arange(32), [4, 8]) * 2)) + late[:, None])";
  Job job = InManyStages(JobFor(kProgram, {{"late", late}}, {}, Delivery::kKeep));
  ASSERT_GT(job.plan->stages.size(), 1);
  job.arguments[0].arriving = true;
  Execution execution(*gpu, job, {});
  while (execution.RunTile(0) == TileResult::kRan) continue;
  EXPECT_GT(fake::GetCounts().launches, 0);
  late.mutable_data()[0] = std::byte{5};
  execution.InputArrived(0, 4);
  while (execution.RunTile(0) == TileResult::kRan) continue;
  ASSERT_EQ(execution.status(), absl::OkStatus());
  EXPECT_EQ(execution.result(0).Host()->ValueAt(0), 2 * (31 + 38) + 5);
}

TEST_F(ReplayTest, AnIdleBlockIsNotInUseAndGoesBeforeAnyCopy) {
  const auto gpu = fake::OpenGpu(kTuring);
  const int64_t idle = gpu->memory().used_bytes;
  const Job job = WithTemporary();
  ASSERT_TRUE(RunToEnd(*gpu, job).ok());
  EXPECT_EQ(gpu->memory().used_bytes, idle);

  const std::vector weights = {TensorHandle(RandomIntegers({kF32, {1 << 16}}, 1)),
                               TensorHandle(RandomIntegers({kF32, {1 << 16}}, 2))};
  for (const TensorHandle& weight : weights) {
    // There is room for two of the block and the two weights.
    fake::SetFaults({.stolen_bytes = fake::Faults().memory_bytes - idle - (600 << 10)});
    ASSERT_TRUE(RunToEnd(*gpu, JobFor("w[:9] + 1", {}, {{"w", weight}})).ok());
  }
  for (const TensorHandle& weight : weights) {
    EXPECT_NE(weight.storage()->CopyOn(gpu.get()), nullptr);
  }
  fake::SetFaults({});
  ASSERT_TRUE(RunToEnd(*gpu, job).ok());
  EXPECT_EQ(fake::GetCounts().allocations, 1);
}

TEST_F(ReplayTest, IdleBlocksAreBoundedAndTheOldestGoesFirst) {
  const auto gpu = fake::OpenGpu(kTuring, {.replay_bytes = 600 << 10});
  const std::vector jobs = {WithTemporary(), WithTemporary(), WithTemporary()};
  std::vector<int64_t> allocations;
  for (const int i : {0, 1, 0, 2, 0, 1}) {
    fake::SetFaults({});
    ASSERT_TRUE(RunToEnd(*gpu, jobs[i]).ok());
    allocations.push_back(fake::GetCounts().allocations);
  }
  EXPECT_EQ(allocations, (std::vector<int64_t>{1, 1, 0, 1, 0, 1}));
}

TEST_F(ReplayTest, GraphsTooLargeToKeepPushOutNoBlock) {
  const auto gpu = fake::OpenGpu(kTuring, {.replay_bytes = 300 << 10});
  const Job job = WithTemporary();
  ASSERT_TRUE(RunToEnd(*gpu, job).ok());
  ChainProgram chain(60);
  Run(*gpu, chain, 9);
  fake::SetFaults({});
  ASSERT_TRUE(RunToEnd(*gpu, job).ok());
  EXPECT_EQ(fake::GetCounts().allocations, 0);
}

TEST_F(ReplayTest, GraphsAreChargedOnceForAKernelThatTheyKeepLoaded) {
  fake::SetFaults({.skips_kernels = true});
  const Driver driver = fake::FakeDriver();
  const auto gpu = Gpu::Open(driver, kTuring, std::make_shared<Compiler>(driver, kMiB), {}).value();
  const Job job = WithTemporary();
  const auto loaded = gpu->KernelFor(Lower(*job.plan, {})->sources.front()).value();
  const auto enqueue = [&](Stream& stream) -> absl::Status {
    const std::vector<std::byte> parameter(kernel::kMaxParameterBytes);
    for (int i = 0; i < 40; ++i) HP_RETURN_IF_ERROR(stream.Launch(loaded, {}, parameter));
    return absl::OkStatus();
  };
  GraphCache graphs(gpu->context());
  std::vector<int64_t> bytes;
  for (int repeat = 0; repeat < 2; ++repeat) {
    graphs.BeginJob();
    ASSERT_EQ(gpu->WithStream(enqueue, &graphs), absl::OkStatus());
    bytes.push_back(graphs.bytes());
  }
  EXPECT_EQ(fake::GetCounts().graphs_made, 2);
  EXPECT_EQ(bytes[1] - bytes[0], loaded->bytes());
}

TEST_F(ReplayTest, AJobAsksForOneWorkerForEachBandInFlight) {
  const auto gpu = fake::OpenGpu(kTuring, {.band_transfer_bytes = 1000, .band_work = 1 << 16});
  const auto workers = [&](int elements, Delivery delivery) {
    const std::string text = absl::StrCat("arange(", elements, ") * 2");
    return gpu->EstimateJob(JobFor(text, {}, {}, delivery)).max_workers;
  };
  EXPECT_EQ(workers(1 << 10, Delivery::kKeep), 1);
  EXPECT_EQ(workers(1 << 20, Delivery::kKeep), 2);
  EXPECT_EQ(workers(1 << 10, Delivery::kStream), Tuning().streams);
}

}  // namespace
}  // namespace halfpipe::cuda
