#include "server/schedule/tasks.h"

#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"

namespace halfpipe {

JobTask::JobTask(const Dispatcher::Placement& placement, Job job, Events events)
    : pool_(placement.device_queue->pool),
      one_thread_seconds_(placement.estimate.one_thread_seconds),
      finished_(std::move(events.finished)) {
  Dispatcher::DeviceQueue& queue = *placement.device_queue;
  JobProgress::Events own{[this] { pool_.Wake(*this); }, std::move(events.piece_ready)};
  if (Batcher::Suits(job, placement.estimate)) {
    auto batched = queue.batcher.Make(std::move(job), placement.estimate, std::move(own));
    batched_ = batched.get();
    execution_ = std::move(batched);
  } else {
    execution_ = std::make_shared<Execution>(queue.device, std::move(job), std::move(own));
  }
}

absl::Status JobTask::Start(const std::shared_ptr<JobTask>& task, Ticket ticket) {
  if (!task->batched_) return task->pool_.RunOrSubmit(task, ticket, task->one_thread_seconds_);
  ticket.works_for_others = true;
  HP_RETURN_IF_ERROR(task->pool_.Submit(task, ticket));
  // Not left to its first turn, which may come only after the cohort that it could have joined.
  task->batched_->Enter();
  return absl::OkStatus();
}

TileResult JobTask::RunTile(int worker) {
  if (double unset = 0; start_time_ == unset) start_time_.compare_exchange_strong(unset, Now());
  return execution_->RunTile(worker);
}

void SerialTask::Cancel(absl::Status reason) {
  const MutexLock lock(mutex_);
  status_.Update(std::move(reason));
}

absl::Status SerialTask::status() const {
  const MutexLock lock(mutex_);
  return status_;
}

void SerialTask::OnFinished() {
  HP_DCHECK(finished_ != nullptr);  // a task finishes once
  std::exchange(finished_, nullptr)(status());
}

}  // namespace halfpipe
