#include "server/schedule/compile_queue.h"

#include <gtest/gtest.h>

#include <atomic>
#include <future>

#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

// Compiles for as long as `more` holds.
absl::Status Spin(const CompileQueue::Checkpoint& checkpoint, const std::function<bool()>& more) {
  while (more()) HP_RETURN_IF_ERROR(checkpoint());
  return absl::OkStatus();
}

void Fail(const absl::Status& status) { ADD_FAILURE() << status; }

TEST(CompileQueueTest, AShortCompilePassesMoreEndlessOnesThanThereAreThreads) {
  constexpr int kEndless = 8;
  std::atomic<bool> short_one_ran = false;
  std::atomic<int> finished = 0;
  {
    CompileQueue queue(/*threads_per_level=*/2, /*max_queue=*/100);
    const auto endless = [&](const CompileQueue::Checkpoint& checkpoint) {
      HP_RETURN_IF_ERROR(Spin(checkpoint, [&] { return !short_one_ran; }));
      ++finished;
      return absl::OkStatus();
    };
    const auto brief = [&](const CompileQueue::Checkpoint& /*checkpoint*/) {
      short_one_ran = true;
      return absl::OkStatus();
    };
    const Caller caller{.deadline = Now() + 60};
    for (int i = 0; i < kEndless; ++i) queue.Submit({caller, endless, Fail});
    queue.Submit({caller, brief, Fail});
  }
  EXPECT_EQ(finished, kEndless);
}

TEST(CompileQueueTest, ALongCompileAloneIsNotStartedAgain) {
  std::atomic<int> attempts = 0;
  {
    CompileQueue queue(/*threads_per_level=*/2, /*max_queue=*/100);
    const auto attempt = [&](const CompileQueue::Checkpoint& checkpoint) {
      ++attempts;
      return Spin(checkpoint, [end = Now() + 0.05] { return Now() < end; });
    };
    queue.Submit({{}, attempt, Fail});
  }
  EXPECT_EQ(attempts, 1);
}

TEST(CompileQueueTest, ADeadlineEndsACompile) {
  std::promise<absl::Status> ended;
  CompileQueue queue(/*threads_per_level=*/2, /*max_queue=*/100);
  queue.Submit({{.deadline = Now() + 0.02},
                [](const auto& checkpoint) { return Spin(checkpoint, [] { return true; }); },
                [&](absl::Status status) { ended.set_value(std::move(status)); }});
  EXPECT_TRUE(absl::IsDeadlineExceeded(ended.get_future().get()));
}

}  // namespace
}  // namespace halfpipe
