#include "server/schedule/worker_pool.h"

#include <gtest/gtest.h>

#include <chrono>
#include <thread>

namespace halfpipe {
namespace {

class CountedTask final : public Task {
 public:
  CountedTask(int tiles, std::chrono::milliseconds each) : tiles_(tiles), each_(each) {}

  TileResult RunTile(int /*worker*/) override {
    std::this_thread::sleep_for(each_);
    return ++tiles_run < tiles_ ? TileResult::kRan : TileResult::kFinished;
  }
  void Cancel(absl::Status /*reason*/) override {}
  void OnFinished() override { finisher = std::this_thread::get_id(); }

  int tiles_run = 0;
  std::thread::id finisher;

 private:
  const int tiles_;
  const std::chrono::milliseconds each_;
};

// Returns once the task has finished or been refused.
absl::StatusCode OfferToAFullQueue(const std::shared_ptr<Task>& task, const Ticket& ticket,
                                   double one_thread_seconds) {
  WorkerPool pool("test", /*workers=*/1, /*max_queue=*/0);
  return pool.RunOrSubmit(task, ticket, one_thread_seconds).code();
}

constexpr double kBrief = 1e-6;
constexpr std::chrono::milliseconds kInstant(0);

TEST(WorkerPoolTest, ABriefTaskRunsOnTheThreadThatBringsIt) {
  const auto task = std::make_shared<CountedTask>(1, kInstant);
  EXPECT_EQ(OfferToAFullQueue(task, {.seconds = kBrief}, kBrief), absl::StatusCode::kOk);
  EXPECT_EQ(task->finisher, std::this_thread::get_id());
}

TEST(WorkerPoolTest, ATaskThatOutlastsItsEstimateIsHandedOn) {
  const auto task = std::make_shared<CountedTask>(3, std::chrono::milliseconds(1));
  EXPECT_EQ(OfferToAFullQueue(task, {.seconds = kBrief}, kBrief), absl::StatusCode::kOk);
  EXPECT_EQ(task->tiles_run, 3);
  EXPECT_NE(task->finisher, std::this_thread::get_id());
}

TEST(WorkerPoolTest, ATaskThatIsBriefOnlyOnManyWorkersMustBeAdmitted) {
  const auto task = std::make_shared<CountedTask>(64, kInstant);
  EXPECT_EQ(OfferToAFullQueue(task, {.seconds = kBrief}, 64 * kBrief),
            absl::StatusCode::kResourceExhausted);
  EXPECT_EQ(task->tiles_run, 0);
}

TEST(WorkerPoolTest, ALateTaskNeitherRunsNorJumpsTheQueue) {
  const auto task = std::make_shared<CountedTask>(1, kInstant);
  EXPECT_EQ(OfferToAFullQueue(task, {.seconds = kBrief, .deadline = Now() - 1}, kBrief),
            absl::StatusCode::kResourceExhausted);
  EXPECT_EQ(task->tiles_run, 0);
}

}  // namespace
}  // namespace halfpipe
