// The kinds of work that a call gives to worker pools.
#pragma once

#include <atomic>
#include <functional>
#include <memory>

#include "absl/status/status.h"
#include "kernels/base/mutex.h"
#include "kernels/runtime/execution.h"
#include "server/schedule/dispatcher.h"
#include "server/schedule/worker_pool.h"

namespace halfpipe {

// A job on a device.
class JobTask final : public Task {
 public:
  struct Events {
    std::function<void()> piece_ready;
    std::function<void(JobTask&)> finished;
  };

  JobTask(const Dispatcher::Placement& placement, Job job, Events events);

  // Gives the task to its device's workers, or runs it at once if it is very brief. It fails as
  // WorkerPool::Submit() does.
  static absl::Status Start(const std::shared_ptr<JobTask>& task, Ticket ticket);

  TileResult RunTile(int worker) override;
  bool worth_a_turn() const override { return execution_->worth_a_turn(); }
  double wake_time() const override { return batched_ ? batched_->wake_time() : kNever; }
  void Cancel(absl::Status reason) override { execution_->Cancel(reason); }
  void OnFinished() override { finished_(*this); }

  JobProgress& execution() { return *execution_; }
  // When its first tile began, or 0.
  double start_time() const { return batched_ ? batched_->start_time() : start_time_.load(); }

 private:
  WorkerPool& pool_;
  const double one_thread_seconds_;
  std::function<void(JobTask&)> finished_;
  std::atomic<double> start_time_ = 0;
  std::shared_ptr<JobProgress> execution_;
  BatchedJob* batched_ = nullptr;  // `execution_`, if the job may run in a cohort
};

// Work for one worker at a time, which ends by calling `finished` with its status.
class SerialTask : public Task {
 public:
  using Finished = std::function<void(absl::Status)>;

  explicit SerialTask(Finished finished) : finished_(std::move(finished)) {}

  // Unless this is overridden, the task has no tiles and does all its work in `finished`.
  TileResult RunTile(int /*worker*/) override { return TileResult::kFinished; }
  void Cancel(absl::Status reason) final;
  void OnFinished() final;

 protected:
  absl::Status status() const;

 private:
  Finished finished_;
  mutable Mutex mutex_;
  absl::Status status_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace halfpipe
