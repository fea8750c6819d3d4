// Cohorts on a GPU: what the device suite's small jobs do not reach, and what may go wrong.
#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "kernels/cuda/testing/fake_gpus.h"
#include "kernels/cuda/testing/programs.h"
#include "kernels/runtime/run.h"
#include "kernels/runtime/testing/counting_device.h"

namespace halfpipe::cuda {
namespace {

using enum DType;

constexpr int kTuring = 1;
constexpr int kAmpere = 2;

class JointFlightTest : public ::testing::Test {
 protected:
  static constexpr int64_t kLines = 523;
  static constexpr int64_t kDepth = 40;

  void SetUp() override { fake::SetFaults({}); }
  void TearDown() override { fake::SetFaults({}); }

  void Add(const std::string& program, const Shape& batch, DType dtype = kF16) {
    Shape shape = batch;
    shape.push_back(kDepth);
    const NamedTensors inputs = {{"x", RandomIntegers({dtype, shape}, 2 + jobs_.size())}};
    jobs_.push_back(JobFor(program, inputs, {{"w", weight_}}));
    wanted_.push_back(InterpretProgram(program, inputs, {{"w", weight_.Host().value()}}).value());
  }

  void ExpectRight(size_t member, const Outputs& got) const {
    ASSERT_EQ(got.status(), absl::OkStatus()) << "member " << member;
    for (size_t i = 0; i < got->size(); ++i) {
      const std::string& name = jobs_[member].plan->outputs[i].name;
      EXPECT_EQ(FirstDifference((*got)[i], wanted_[member].at(name)), "")
          << name << " of member " << member;
    }
  }

  // Runs the jobs that were added, and forgets them. Returns the number of joint flights.
  int RunAndCheck(Device& gpu) {
    CountingDevice device(gpu);
    const std::vector<Outputs> got = RunAsCohort(device, jobs_);
    for (size_t member = 0; member < got.size(); ++member) ExpectRight(member, got[member]);
    jobs_.clear();
    wanted_.clear();
    return device.joint_passes;
  }

  TensorHandle weight_{RandomIntegers({kF16, {kLines, kDepth}}, 1)};
  std::vector<Job> jobs_;
  std::vector<NamedTensors> wanted_;
};

TEST_F(JointFlightTest, SumsComeInChunksOfTheWeight) {
  for (const FastPaths off : {FastPaths(), FastPaths::All()}) {
    const auto gpu =
        fake::OpenGpu(kAmpere, {.chunk_elements = 1800, .packed_bytes = 0, .switched_off = off});
    for (const char* program : {
             "f32(x @ w.T) + w[:, 0]",
             "f32(w @ x.T) + w[:, :1]",
             "f32(x @ w[::-1].T)",
             "v, i = topk(f32(x @ w.T), 3); return v, i",
             "v, i = topk(f32(x @ w.T) + w[:, 0], 3); return v, i",
             "v, i = topk(f32(w @ x.T), 2); return v, i",
         }) {
      SCOPED_TRACE(program);
      for (const int64_t rows : {2, 3, 2}) Add(program, {rows});
      EXPECT_EQ(RunAndCheck(*gpu), 1);
    }
  }
}

TEST_F(JointFlightTest, MembersMayDifferInProgramSideAndType) {
  Add("f32(x @ w.T) + w[:, 0]", {3});
  Add("f32(w @ x)", {});
  Add("v, i = topk(f32(x @ w.T), 3); return v, i", {1}, kBf16);
  // It has more matrices than one launch stacks.
  Add("f32(x[::-1, 1:] @ w.T)", {33, 2}, kF32);
  Add("f32(x[::-1] @ w.T)", {2, 2});
  // It multiplies again after the others have ended.
  Add("f32(sign(x @ w.T) @ w)", {2});
  EXPECT_EQ(RunAndCheck(*fake::OpenGpu(kAmpere, {.packed_bytes = 0})), 1);
}

TEST_F(JointFlightTest, MembersMeetAgainWhenTheirFlightsEndAtDifferentStages) {
  constexpr const char* kLayers = R"(for i in range(3):
  h = sign(f32(x @ w.T) + w[:, 0])
  x = f16(sign(f32(f16(h - max(h, axis=0)) @ w)))
return x)";
  for (const int64_t band_work : {Tuning().band_work, int64_t{4} << 20}) {
    for (const int64_t rows : {2, 5, 3}) Add(kLayers, {rows});
    for (Job& job : std::span(jobs_).first(2)) job = InManyStages(job);
    const int flights = RunAndCheck(*fake::OpenGpu(kTuring, {.band_work = band_work}));
    EXPECT_EQ(flights > 1, band_work < Tuning().band_work);
  }
}

TEST_F(JointFlightTest, BandsShareTheirPartsOfAWeightOnTheLeft) {
  weight_ = TensorHandle(RandomIntegers({kF16, {1030, kDepth}}, 1));
  for (int member = 0; member < 3; ++member) Add("f32(w @ x.T) + w[:, :1]", {2});
  EXPECT_GT(RunAndCheck(*fake::OpenGpu(kAmpere, {.band_transfer_bytes = 4096})), 1);
}

TEST_F(JointFlightTest, AReplayFollowsNewMembers) {
  const auto gpu = fake::OpenGpu(kAmpere);
  for (int member = 0; member < 4; ++member) Add("f32(x @ w.T) + w[:, 0]", {1 + member});
  for (int round = 0; round < 4; ++round) {
    // The graphs belong to the first member's plan.
    std::ranges::rotate(jobs_.begin() + 1, jobs_.begin() + 2, jobs_.end());
    std::ranges::rotate(wanted_.begin() + 1, wanted_.begin() + 2, wanted_.end());
    fake::SetFaults({});
    const std::vector<Outputs> got = RunAsCohort(*gpu, jobs_);
    for (size_t member = 0; member < got.size(); ++member) ExpectRight(member, got[member]);
  }
  EXPECT_EQ(fake::GetCounts().launches_in_graphs, 6);
}

TEST_F(JointFlightTest, WithoutMemoryToShareMembersMultiplyOrRunAlone) {
  // Without an arena, all scratch is allocated.
  const Tuning tuning = {.streams = 1, .staging_bytes = 64 << 10, .packed_bytes = 0};
  const int64_t idle = fake::OpenGpu(kTuring, tuning)->memory().used_bytes;
  constexpr int64_t kRows = 8;
  constexpr int64_t kResultBytes = kRows * kLines * sizeof(float);
  struct Case {
    int64_t room_in_results;
    int joint_flights;
    int products;
  };
  // The joint product's sums take as much as all three results.
  for (const Case& with : {Case{7, 1, 1}, Case{4, 1, 3}, Case{2, 0, 3}}) {
    SCOPED_TRACE(with.room_in_results);
    const int64_t room = weight_.type().bytes() + with.room_in_results * kResultBytes;
    fake::SetFaults({.memory_bytes = (idle + room) / 9 * 10});
    // The old handle's copy keeps the last GPU open.
    weight_ = TensorHandle(weight_.Host().value());
    const auto gpu = fake::OpenGpu(kTuring, tuning);
    for (int member = 0; member < 3; ++member) Add("f32(x @ w.T)", {kRows});
    EXPECT_EQ(RunAndCheck(*gpu), with.joint_flights);
    EXPECT_EQ(fake::GetCounts().products, with.products);
  }
}

TEST_F(JointFlightTest, AnyCallOfTheDriverMayFail) {
  const auto gpu = fake::OpenGpu(kTuring, {.staging_bytes = 64 << 10, .packed_bytes = 0});
  for (const int64_t rows : {1, 2}) Add("f32(x @ w.T) + w[:, 0]", {rows});
  RunAsCohort(*gpu, jobs_);
  int spared_one = 0;
  for (int64_t call = 0;; ++call) {
    SCOPED_TRACE(call);
    fake::SetFaults({.calls_until_error = call, .error = CUDA_ERROR_INVALID_VALUE});
    const std::vector<Outputs> got = RunAsCohort(*gpu, jobs_);
    for (size_t member = 0; member < got.size(); ++member) {
      if (got[member].ok()) ExpectRight(member, got[member]);
    }
    spared_one += got[0].ok() != got[1].ok() ? 1 : 0;
    // A wait is the last call that can fail, and its failure loses the GPU.
    if (!gpu->health().ok() || fake::GetCounts().fallible_calls <= call) break;
  }
  EXPECT_GT(spared_one, 0);
}

TEST_F(JointFlightTest, OnlyJobsThatAreBoundByTheirWeightsWaitForCompany) {
  fake::SetFaults({.skips_kernels = true});
  const auto gpu = fake::OpenGpu(kTuring);
  const TensorHandle large(Tensor::Allocate({kF16, {14336, 4096}}).value());
  const auto job_for = [&](absl::string_view program, int64_t rows) {
    return JobFor(program, {{"x", RandomIntegers({kF16, {rows, 4096}}, 1)}}, {{"w", large}});
  };
  const auto once_warm = [&](absl::string_view program, int64_t rows) {
    const Job job = job_for(program, rows);
    EXPECT_EQ(RunToEnd(*gpu, job).status(), absl::OkStatus());
    return gpu->EstimateJob(job);
  };
  EXPECT_EQ(gpu->EstimateJob(job_for("x @ w.T", 3)).shared_weight, nullptr) << "it must upload";
  for (const char* program : {"x @ w.T", "w @ x.T", "v, i = topk(f32(x @ w.T), 10)"}) {
    const Device::Estimate estimate = once_warm(program, 3);
    EXPECT_EQ(estimate.shared_weight, large.storage().get()) << program;
    EXPECT_EQ(estimate.shared_rows, 3) << program;
  }
  EXPECT_EQ(gpu->EstimateJob(job_for("x @ w.T + 1", 3)).shared_weight, nullptr)
      << "it must compile";
  EXPECT_EQ(once_warm("x[:, :64] @ w[:, :64].T", 3).shared_weight, nullptr) << "it stays in L2";
  constexpr absl::string_view kManyLaunches =
      "y = 0\nfor i in range(56):\n  y += x @ w[256 * i:256 * (i + 1)].T\nreturn y";
  EXPECT_EQ(once_warm(kManyLaunches, 3).shared_weight, nullptr);
}

}  // namespace
}  // namespace halfpipe::cuda
