#include "server/schedule/compile_queue.h"

#include <algorithm>
#include <ctime>
#include <utility>

#include "absl/time/time.h"
#include "kernels/base/check.h"
#include "server/schedule/tasks.h"

namespace halfpipe {
namespace {

// CPU time rather than wall time, so that a busy machine does not make a short compile look long.
double ThreadSeconds() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return absl::ToDoubleSeconds(absl::DurationFromTimespec(time));
}

bool TryTake(std::atomic<int>& permits) {
  int free = permits;
  while (free > 0 && !permits.compare_exchange_weak(free, free - 1)) continue;
  return free > 0;
}

}  // namespace

CompileQueue::Level::Level(double seconds, int threads, int max_queue)
    : allowed_seconds(seconds),
      overrun_permits(threads / 2),
      pool("hp-compile", threads, max_queue) {}

CompileQueue::CompileQueue(int threads_per_level, int max_queue) {
  // Enough to compile a few lines, a few layers, a whole model, and anything.
  for (size_t level = 0; const double seconds : {0.004, 0.025, 0.2, kNever}) {
    levels_[level++].emplace(seconds, threads_per_level, max_queue);
  }
}

CompileQueue::~CompileQueue() {
  // First to last, because a level that is draining may still demote work to the next.
  for (std::optional<Level>& level : levels_) level.reset();
}

bool CompileQueue::empty() const {
  return std::ranges::all_of(levels_, [](const auto& level) { return level->pool.empty(); });
}

void CompileQueue::Enqueue(Work work, size_t level) {
  HP_DCHECK(level < levels_.size());  // the last level has no time limit, so it demotes nothing
  const Ticket ticket{
      .client = work.caller.client, .deadline = work.caller.deadline, .max_workers = 1};
  const auto on_queued = work.on_queued;
  const auto task = std::make_shared<SerialTask>(
      [this, level, work = std::move(work)](absl::Status status) mutable {
        if (status.ok()) return Attempt(std::move(work), level);
        work.attempt = nullptr;  // frees the request before the caller is told
        work.on_error(std::move(status));
      });
  WorkerPool& pool = levels_[level]->pool;
  absl::Status status = on_queued ? on_queued(task, pool) : absl::OkStatus();
  if (status.ok()) status = pool.Submit(task, ticket);
  if (status.ok()) return;
  task->Cancel(std::move(status));
  task->OnFinished();
}

void CompileQueue::Attempt(Work work, size_t level) {
  Level& here = *levels_[level];
  const double end = ThreadSeconds() + here.allowed_seconds;
  bool overruns = false;
  bool is_demoted = false;
  absl::Status status = work.attempt([&] {
    if (Now() >= work.caller.deadline) {
      return absl::DeadlineExceededError("the call's deadline has passed");
    }
    if (overruns || ThreadSeconds() < end) return absl::OkStatus();
    overruns = TryTake(here.overrun_permits);
    is_demoted = !overruns;
    return is_demoted ? absl::CancelledError("the compile starts again") : absl::OkStatus();
  });
  if (overruns) ++here.overrun_permits;
  if (status.ok()) return;
  if (is_demoted) return Enqueue(std::move(work), level + 1);
  work.attempt = nullptr;
  work.on_error(std::move(status));
}

}  // namespace halfpipe
