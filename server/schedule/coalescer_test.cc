#include "server/schedule/coalescer.h"

#include <gtest/gtest.h>

#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#include "kernels/cpu/cpu_device.h"
#include "kernels/runtime/run.h"
#include "kernels/runtime/testing/jobs.h"

namespace halfpipe {
namespace {

constexpr int kWorkers = 4;

class CountingCpu final : public Device {
 public:
  const Description& description() const override { return cpu_->description(); }
  Estimate EstimateJob(const Job& job) const override { return cpu_->EstimateJob(job); }
  absl::StatusOr<std::unique_ptr<Runner>> Prepare(const Job& job) override {
    ++jobs;
    return cpu_->Prepare(job);
  }

  std::atomic<int> jobs = 0;

 private:
  std::unique_ptr<Device> cpu_ = MakeCpuDevice(kWorkers);
};

class CoalescerTest : public testing::Test {
 protected:
  // Only `i` differs between calls. The table has 9 rows.
  Job JobFor(double index) const {
    Job job = model_;
    for (size_t id = 0; id < job.arguments.size(); ++id) {
      job.arguments[id].resident = job.plan->bindings[id].name != "i";
      if (job.arguments[id].resident) continue;
      job.arguments[id].handle =
          TensorHandle(Tensor::FromValues({DType::kI64, {1}}, {&index, 1}).value());
    }
    return job;
  }

  // Asks each call for one tile. Only the first can start.
  std::vector<std::shared_ptr<JobProgress>> Arrive(const std::vector<double>& indices) {
    std::vector<std::shared_ptr<JobProgress>> calls;
    for (const double index : indices) {
      calls.push_back(coalescer_.Join(JobFor(index), {}));
      EXPECT_EQ(calls.back()->RunTile(0),
                calls.size() == 1 ? TileResult::kRan : TileResult::kWaitingForCaller);
    }
    return calls;
  }

  static void Finish(const std::vector<std::shared_ptr<JobProgress>>& calls, int worker = 0) {
    for (bool busy = true; busy; std::this_thread::yield()) {
      busy = false;
      for (const auto& call : calls) busy |= call->RunTile(worker) != TileResult::kFinished;
    }
  }

  void ExpectAsAlone(const JobProgress& call, double index) {
    ASSERT_TRUE(call.status().ok()) << call.status();
    EXPECT_EQ(
        FirstDifference(call.result(0).Host().value(), RunToEnd(device_, JobFor(index))->at(0)),
        "");
  }

  const Job model_ = MakeJob("y = softmax(f32(table[i] @ w.T) + arange(1024) / 100)",
                             {{"i", RandomIntegers({DType::kI64, {1}}, 1)},
                              {"table", RandomReals({DType::kF16, {9, 512}}, 2)},
                              {"w", RandomReals({DType::kF16, {1024, 512}}, 3)}})
                         .value();
  CountingCpu device_;
  Coalescer coalescer_{device_};
};

TEST_F(CoalescerTest, SuitsOnlyJobsWithResidentWeights) {
  EXPECT_TRUE(Coalescer::Suits(JobFor(0), device_.EstimateJob(model_)));
  EXPECT_FALSE(Coalescer::Suits(model_, device_.EstimateJob(model_)));
}

TEST_F(CoalescerTest, WaitingCallsRunAsOneWithTheSameBits) {
  const auto calls = Arrive({0, 1, 2, 3, 4});
  Finish(calls);
  EXPECT_EQ(device_.jobs, 2);
  for (int index = 0; index < 5; ++index) ExpectAsAlone(*calls[index], index);
}

TEST_F(CoalescerTest, ABadIndexFailsOnlyItsOwnCall) {
  const auto calls = Arrive({0, 1, 99, 3});
  Finish(calls);
  EXPECT_EQ(calls[2]->status().code(), absl::StatusCode::kOutOfRange);
  for (const int index : {0, 1, 3}) ExpectAsAlone(*calls[index], index);
}

TEST_F(CoalescerTest, ACancelledCallHarmsNoOther) {
  const auto calls = Arrive({0, 1, 2, 3, 4});
  calls[4]->Cancel(absl::CancelledError("while it waits"));
  EXPECT_EQ(calls[4]->RunTile(0), TileResult::kFinished);
  calls[0]->Cancel(absl::CancelledError("while it runs alone"));
  Finish({calls[0]});
  ASSERT_EQ(calls[1]->RunTile(0), TileResult::kRan);
  calls[1]->Cancel(absl::CancelledError("while it runs with others"));
  Finish(calls);
  for (const int index : {0, 1, 4}) EXPECT_TRUE(absl::IsCancelled(calls[index]->status()));
  for (const int index : {2, 3}) ExpectAsAlone(*calls[index], index);
}

TEST_F(CoalescerTest, ManyWorkersMayShareEveryCall) {
  std::vector<std::shared_ptr<JobProgress>> calls(40);
  for (int index = 0; index < 40; ++index) calls[index] = coalescer_.Join(JobFor(index % 9), {});
  {
    std::vector<std::jthread> workers(kWorkers);
    for (int worker = 0; worker < kWorkers; ++worker) {
      workers[worker] = std::jthread([&, worker] { Finish(calls, worker); });
    }
    for (int index = 0; index < 40; index += 2) calls[index]->Cancel(absl::CancelledError(""));
  }
  for (int index = 1; index < 40; index += 2) ExpectAsAlone(*calls[index], index % 9);
}

}  // namespace
}  // namespace halfpipe
