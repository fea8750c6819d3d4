#include "server/schedule/tasks.h"

#include <utility>

#include "kernels/base/check.h"

namespace halfpipe {

JobTask::JobTask(Device& device, WorkerPool& pool, Coalescer* coalescer, Job job, Events events)
    : finished_(std::move(events.finished)) {
  JobProgress::Events own{[this, &pool] { pool.Wake(*this); }, std::move(events.piece_ready)};
  execution_ = coalescer != nullptr
                   ? coalescer->Join(std::move(job), std::move(own))
                   : std::make_shared<Execution>(device, std::move(job), std::move(own));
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
