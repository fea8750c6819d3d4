// The threads of one device, which take turns on tasks as a Policy tells them.
#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "kernels/base/mutex.h"
#include "kernels/runtime/execution.h"
#include "server/schedule/policy.h"

namespace halfpipe {

// Seconds on the steady clock that tickets use.
double Now();

// Work that is divided into tiles of bounded length. JobProgress documents the first three methods.
class Task {
 public:
  virtual ~Task() = default;

  virtual TileResult RunTile(int worker) = 0;
  virtual bool worth_a_turn() const { return true; }
  virtual void Cancel(absl::Status reason) = 0;
  // When a task that parks is woken, if nothing wakes it sooner.
  virtual double wake_time() const { return kNever; }
  // Called once, with no lock held, by the first worker that sees kFinished.
  virtual void OnFinished() = 0;

 private:
  friend class WorkerPool;

  Policy::TaskId id_ = 0;  // use WorkerPool::IdOf(), which requires the pool's lock
  // A parking worker sets `parked_` and then reads `wakes_`; Wake() increments `wakes_` and then
  // reads `parked_`. One of them sees the other's write, so no wake-up is lost, and waking a task
  // that is running takes no lock.
  std::atomic<uint64_t> wakes_ = 0;
  std::atomic<bool> parked_ = false;
  std::atomic<bool> finished_ = false;
};

// How workers wait. Waking a thread takes tens of microseconds, which a model would pay at each of
// its steps and calls. But spinning uses up a CPU quota, and takes a core that may be shared.
enum class Spinning : uint8_t { kFreely, kBriefly };

// A worker takes the pool's lock between turns, not for each of a turn's many tiles. Thread-safe.
class WorkerPool {
 public:
  // `name` shows in thread listings.
  WorkerPool(const std::string& name, int workers, int max_queue,
             Spinning spinning = Spinning::kBriefly);
  // Waits for every task to finish.
  ~WorkerPool();

  // Fails as Policy::Submit() does, and then never touches the task again.
  absl::Status Submit(std::shared_ptr<Task> task, const Ticket& ticket);
  // Like Submit(), but a task that takes less time than waking a worker runs on this thread, and is
  // queued only if it must wait or overruns its estimate. Here it runs as worker 0, concurrently
  // with the real worker 0. The caller must hold no lock.
  absl::Status RunOrSubmit(std::shared_ptr<Task> task, Ticket ticket, double one_thread_seconds);
  // The task has work again after some RunTile() found none.
  void Wake(Task& task);
  // The task was cancelled, and should end without waiting in the queue.
  void Expedite(Task& task);

  double ExpectedWait(const Ticket& ticket) const;
  int queue_depth() const;
  bool empty() const;

 private:
  struct TurnEnd {
    Policy::Outcome outcome;
    // Task::wakes_ before the last RunTile(). If it has changed since, the task must not park.
    uint64_t wakes = 0;
  };

  Policy::TaskId& IdOf(Task& task) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) { return task.id_; }
  bool is_drained() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return stopping_ && policy_.empty();
  }

  void Work(int worker);
  void Unpark(Task& task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void RingAlarms(double now) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // These two release the lock while they wait or work.
  void WaitForWork(double spin_seconds) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TakeTurn(const Policy::Turn& turn, double start, int worker)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  TurnEnd RunTiles(Task& task, double start, int worker) ABSL_LOCKS_EXCLUDED(mutex_);
  // Wakes one more worker if there is work for one. If none is free and the work `is_new`, asks a
  // busy one to end its turn early.
  void RecruitAndUnlock(bool is_new) ABSL_UNLOCK_FUNCTION(mutex_);

  const Spinning spinning_;
  mutable Mutex mutex_{Mutex::Waiting::kSpinFirst};
  CondVar wake_;
  Policy policy_ ABSL_GUARDED_BY(mutex_);
  std::unordered_map<Policy::TaskId, std::shared_ptr<Task>> tasks_ ABSL_GUARDED_BY(mutex_);
  // The wake times of tasks that parked. A task may have been woken since, or have ended.
  std::multimap<double, Policy::TaskId> alarms_ ABSL_GUARDED_BY(mutex_);
  int sleepers_ ABSL_GUARDED_BY(mutex_) = 0;
  // Sleepers that have been notified but have not woken yet.
  int wakes_under_way_ ABSL_GUARDED_BY(mutex_) = 0;
  // At most one idle worker spins instead of sleeping.
  bool has_spinner_ ABSL_GUARDED_BY(mutex_) = false;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  // Hints for workers that hold no lock. They may be stale.
  std::atomic<bool> has_work_ = false;
  std::atomic<bool> yield_wanted_ = false;
  std::atomic<int> queue_depth_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace halfpipe
