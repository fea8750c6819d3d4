// The threads of one device, which take turns on tasks as a Policy tells them.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "kernels/runtime/execution.h"
#include "server/schedule/policy.h"

namespace halfpipe {

// Seconds on the steady clock that tickets use.
double Now();

// Work that comes in bounded pieces. The first three methods are as Execution's.
class Task {
 public:
  virtual ~Task() = default;

  virtual TileResult RunTile(int worker) = 0;
  virtual bool worth_a_turn() const { return true; }
  virtual void Cancel(absl::Status reason) = 0;
  // Called once, with no lock held, by the first worker that sees kFinished.
  virtual void OnFinished() = 0;

 private:
  friend class WorkerPool;

  Policy::TaskId id_ = 0;  // guarded by the pool's mutex
  // A worker sets `parked_` and then reads `wakes_`, and Wake() does the reverse, so no wake is
  // lost, yet the wakes of a task that is running take no lock.
  std::atomic<uint64_t> wakes_ = 0;
  std::atomic<bool> parked_ = false;
  std::atomic<bool> finished_ = false;
};

// A worker takes the pool's lock once in a turn, which is many tiles. Thread-safe.
class WorkerPool {
 public:
  // `name` shows in thread listings.
  WorkerPool(const std::string& name, int workers, int max_queue);
  // Waits for every task to finish.
  ~WorkerPool();

  // Fails as Policy::Submit() does, and then never touches the task again.
  absl::Status Submit(std::shared_ptr<Task> task, const Ticket& ticket);
  // Submit(), except that a task which is briefer than waking a worker begins on this thread, and
  // unless it must wait or outlasts its estimate, finishes there. It runs as worker 0, beside the
  // real one. The caller holds no lock.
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
    // The task's wakes from before its last RunTile().
    uint64_t wakes = 0;
  };
  using Lock = std::unique_lock<std::mutex>;

  void Work(int worker);
  void WaitForWork(Lock& lock, bool spin);
  void TakeTurn(Lock& lock, const Policy::Turn& turn, double start, int worker);
  TurnEnd RunTiles(Task& task, double start, int worker);
  // Brings in one more worker if there is work for one, and unlocks. If none is free and the work
  // `is_new`, asks a busy one to end its turn.
  void Recruit(Lock& lock, bool is_new);

  mutable std::mutex mutex_;
  std::condition_variable wake_;
  Policy policy_;
  std::unordered_map<Policy::TaskId, std::shared_ptr<Task>> tasks_;
  int sleepers_ = 0;
  int wakes_under_way_ = 0;
  bool has_spinner_ = false;
  bool stopping_ = false;
  // Hints for workers that hold no lock.
  std::atomic<bool> has_work_ = false;
  std::atomic<bool> yield_wanted_ = false;
  std::atomic<int> queue_depth_ = 0;
  std::vector<std::thread> threads_;
};

}  // namespace halfpipe
