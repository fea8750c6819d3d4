#include "server/schedule/batcher.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <functional>
#include <latch>
#include <memory>
#include <random>
#include <thread>
#include <vector>

#include "kernels/cpu/cpu_device.h"
#include "kernels/runtime/run.h"
#include "kernels/runtime/testing/counting_device.h"
#include "kernels/runtime/testing/jobs.h"
#include "server/schedule/cohort_policy.h"
#include "server/schedule/tasks.h"

namespace halfpipe {
namespace {

constexpr int kWorkers = 3;
// With this estimate, every call comes in time to join a cohort, however slow this machine is.
constexpr double kAges = 1000;

class BatcherTest : public testing::Test {
 protected:
  using Calls = std::vector<std::shared_ptr<BatchedJob>>;

  // The table has 9 rows.
  Job JobFor(double index, int64_t rows = 1, const char* text = kProgram) const {
    const Tensor ids = Tensor::FromValues({DType::kI64, {rows}}, std::vector(rows, index)).value();
    Job job = MakeJob(text, {{"i", ids}, {"table", table_}, {"w", w_}}).value();
    for (size_t id = 0; id < job.arguments.size(); ++id) {
      if (job.plan->bindings[id].name == "w") job.arguments[id] = {w_handle_, /*resident=*/true};
    }
    return job;
  }

  Device::Estimate EstimateOf(const Job& job, double seconds = kAges) const {
    Device::Estimate estimate = device_.EstimateJob(job);
    estimate.seconds = seconds;
    return estimate;
  }

  std::shared_ptr<BatchedJob> Enter(const Job& job, double seconds = kAges) {
    std::shared_ptr<BatchedJob> call = batcher_.Make(job, EstimateOf(job, seconds), {});
    call->Enter();
    return call;
  }

  // Enough calls to start a cohort beside any that are running.
  Calls EnterFullCohort(double index) {
    Calls calls(CohortPolicy::kMostRows / kAmpleRows);
    for (auto& call : calls) call = Enter(JobFor(index, kAmpleRows));
    return calls;
  }

  // Whether a worker that has begun one cohort finishes it in the turns of `others`.
  bool AreTurnsLentBy(const std::function<Calls()>& others) {
    const Job job = JobFor(0, kAmpleRows);
    const auto lone = Enter(job);
    const Calls begun = EnterFullCohort(0);
    EXPECT_EQ(begun[0]->RunTile(0), TileResult::kRan);
    Finish(others());
    const bool is_finished = begun[0]->RunTile(0) == TileResult::kFinished;
    Finish(begun);
    Finish({lone});
    ExpectAsAlone(*begun.back(), job);
    return is_finished;
  }

  static void Finish(const Calls& calls) {
    const auto ends = [](const auto& call) { return call->RunTile(0) == TileResult::kFinished; };
    while (std::ranges::count_if(calls, ends) < std::ssize(calls)) std::this_thread::yield();
  }

  void ExpectAsAlone(const JobProgress& call, const Job& job) {
    ASSERT_TRUE(call.status().ok()) << call.status();
    EXPECT_EQ(FirstDifference(call.result(0).Host().value(), RunToEnd(*cpu_, job)->at(0)), "");
  }

  static constexpr const char* kProgram = "y = softmax(f32(table[i] @ w.T) + arange(1024) / 100)";

  const Tensor table_ = RandomReals({DType::kF16, {9, 512}}, 2);
  const Tensor w_ = RandomReals({DType::kF16, {1024, 512}}, 3);
  const TensorHandle w_handle_{w_};
  const std::unique_ptr<Device> cpu_ = MakeCpuDevice(kWorkers);
  CountingDevice device_{*cpu_};
  Batcher batcher_{device_};
};

TEST_F(BatcherTest, SuitsOnlyJobsOfFewRowsThatMostlyReadResidentWeights) {
  const auto suits = [&](const Job& job) { return Batcher::Suits(job, device_.EstimateJob(job)); };
  EXPECT_TRUE(suits(JobFor(0)));
  EXPECT_TRUE(suits(JobFor(0, 40)));
  EXPECT_TRUE(suits(JobFor(0, 2, "w @ table[i].T")));
  EXPECT_FALSE(suits(JobFor(0, 500)));
  EXPECT_FALSE(suits(JobFor(
      0, 70, "h = f16(table[i][:, :240] @ w[:80, :240].T); y = f16(table[0] * sum(h)) @ w.T")));
  EXPECT_FALSE(suits(JobFor(0, 1, "table[i] @ w.T + sum(sin(arange(10000000) / 7))")));
  Job sent = JobFor(0);
  for (Job::Argument& argument : sent.arguments) argument.resident = false;
  EXPECT_FALSE(suits(sent));
}

TEST_F(BatcherTest, CallsOfDifferentSizesShareOnePass) {
  std::vector<Job> jobs;
  Calls calls;
  for (int index = 0; index < 5; ++index) {
    calls.push_back(Enter(jobs.emplace_back(JobFor(index, 1 + index % 3))));
  }
  Finish(calls);
  EXPECT_EQ(device_.joint_passes, 1);
  EXPECT_EQ(device_.joined_members, 5);
  for (int index = 0; index < 5; ++index) ExpectAsAlone(*calls[index], jobs[index]);
}

TEST_F(BatcherTest, ACallThatGetsNoTurnsHoldsUpNoOther) {
  const Calls calls = {Enter(JobFor(0, kAmpleRows)), Enter(JobFor(1, kAmpleRows))};
  Finish({calls[1]});
  ExpectAsAlone(*calls[1], JobFor(1, kAmpleRows));
  EXPECT_EQ(calls[0]->RunTile(0), TileResult::kFinished);
  ExpectAsAlone(*calls[0], JobFor(0, kAmpleRows));
}

TEST_F(BatcherTest, AWorkerStaysWithItsCohortInTheTurnsOfAnother) {
  EXPECT_TRUE(AreTurnsLentBy([&] { return EnterFullCohort(1); }));
}

TEST_F(BatcherTest, ACohortLendsOnlyAPartOfItsOwnWork) {
  constexpr double kInstant = 1e-12;
  EXPECT_FALSE(AreTurnsLentBy([&] {
    const Job job = JobFor(1, kAmpleRows);
    Calls calls = {Enter(job, kInstant), Enter(job, kInstant)};
    std::this_thread::sleep_for(std::chrono::duration<double>(CohortPolicy::PatienceFor(kInstant)));
    return calls;
  }));
}

TEST_F(BatcherTest, TokensLendNoTurnsToPrompts) {
  EXPECT_FALSE(AreTurnsLentBy([&] { return Calls{Enter(JobFor(1)), Enter(JobFor(2))}; }));
}

TEST_F(BatcherTest, ACallerThatDoesNotReadHoldsUpNoOther) {
  Job streamed = JobFor(0, 1, "y = (table[i] @ w.T)[0, :1] * f32(arange(2000000))");
  streamed.deliveries = {Delivery::kStream};
  const auto slow = batcher_.Make(streamed, EstimateOf(JobFor(0)), {});
  slow->Enter();
  const auto other = Enter(JobFor(1));
  Finish({other});
  ExpectAsAlone(*other, JobFor(1));
  EXPECT_EQ(slow->RunTile(0), TileResult::kWaitingForCaller);
  int64_t elements = 0;
  for (bool ended = false; !ended;) {
    ended = slow->RunTile(0) == TileResult::kFinished;
    while (const auto piece = slow->TakePiece()) elements += piece->elements.elements();
  }
  EXPECT_EQ(elements, 2000000);
}

TEST_F(BatcherTest, ACancelledCallHarmsNoOther) {
  Calls calls;
  for (int index = 0; index < 5; ++index) calls.push_back(Enter(JobFor(index, kAmpleRows)));
  calls[4]->Cancel(absl::CancelledError("while it waits"));
  EXPECT_EQ(calls[4]->RunTile(0), TileResult::kFinished);
  calls[0]->Cancel(absl::CancelledError("while it runs alone"));
  Finish({calls[0]});
  ASSERT_EQ(calls[3]->RunTile(0), TileResult::kRan);
  calls[3]->Cancel(absl::CancelledError("while it runs with others"));
  Finish({calls[3]});
  // A cancelled call goes before all others, so it must not have done their work.
  EXPECT_EQ(device_.joint_passes, 0);
  Finish(calls);
  EXPECT_EQ(device_.joined_members, 2);
  for (const int index : {0, 3, 4}) EXPECT_TRUE(absl::IsCancelled(calls[index]->status()));
  for (const int index : {1, 2}) ExpectAsAlone(*calls[index], JobFor(index, kAmpleRows));
}

// Workers park tasks here, so a lost wake-up or alarm would hang it.
TEST_F(BatcherTest, CallersThatComeAndGoOnRealWorkersAllGetTheirAnswers) {
  constexpr int kCallers = 6;
  std::vector<Job> jobs;
  std::vector<Tensor> wanted;
  wanted.reserve(4);
  for (int index = 0; index < 4; ++index) {
    wanted.push_back(RunToEnd(*cpu_, jobs.emplace_back(JobFor(index, 1 + index)))->at(0));
  }
  Dispatcher::DeviceQueue queue(device_, {});
  const auto call_repeatedly = [&](uint64_t caller) {
    std::mt19937 random(caller);
    for (uint64_t round = 0; round < 20 + 5 * caller; ++round) {
      const size_t index = random() % jobs.size();
      const auto ended = std::make_shared<std::latch>(1);
      const Dispatcher::Placement placement{&queue, device_.EstimateJob(jobs[index])};
      const auto task = std::make_shared<JobTask>(
          placement, jobs[index], JobTask::Events{{}, [ended](JobTask&) { ended->count_down(); }});
      ASSERT_TRUE(JobTask::Start(task, {caller % 3, placement.estimate.seconds}).ok());
      const bool cancels = random() % 4 == 0;
      if (cancels) {
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 200));
        task->Cancel(absl::CancelledError(""));
        queue.pool.Expedite(*task);
      }
      ended->wait();
      if (cancels && absl::IsCancelled(task->execution().status())) continue;
      ASSERT_TRUE(task->execution().status().ok()) << task->execution().status();
      EXPECT_EQ(FirstDifference(task->execution().result(0).Host().value(), wanted[index]), "");
    }
  };
  {
    std::vector<std::jthread> callers(kCallers);
    for (int caller = 0; caller < kCallers; ++caller) {
      callers[caller] = std::jthread(call_repeatedly, caller);
    }
  }
  EXPECT_GT(device_.joint_passes, 0);
}

TEST_F(BatcherTest, AFloodOfSeveralCohortsOnRealWorkersGetsItsAnswers) {
  constexpr int kCalls = 4 * CohortPolicy::kMostCalls;
  const Job job = JobFor(3);
  std::latch ended(kCalls);
  Dispatcher::DeviceQueue queue(device_, {});
  std::vector<std::shared_ptr<JobTask>> tasks(kCalls);
  for (auto& task : tasks) {
    task = std::make_shared<JobTask>(Dispatcher::Placement{&queue, device_.EstimateJob(job)}, job,
                                     JobTask::Events{{}, [&](JobTask&) { ended.count_down(); }});
  }
  for (uint64_t index = 0; index < kCalls; ++index) {
    EXPECT_TRUE(JobTask::Start(tasks[index], {.client = index % 7, .seconds = 1e-3}).ok());
  }
  ended.wait();
  for (const auto& task : tasks) ExpectAsAlone(task->execution(), job);
}

}  // namespace
}  // namespace halfpipe
