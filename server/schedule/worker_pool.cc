#include "server/schedule/worker_pool.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "kernels/base/status_macros.h"

namespace halfpipe {
namespace {

// Waking a thread takes tens of microseconds, and a model has a hundred steps to wait for.
constexpr double kSpinForTiles = 500e-6;
constexpr double kSpinForTasks = 50e-6;

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Returns whether `done` came true. Offers the core all along, as gRPC's threads may want it.
template <typename Condition>
bool SpinUntil(const Condition& done, double seconds) {
  constexpr int kPausesPerYield = 64;
  const double end = Now() + seconds;
  do {
    for (int i = 0; i < kPausesPerYield; ++i) {
      if (done()) return true;
      Pause();
    }
    std::this_thread::yield();
  } while (Now() < end);
  return false;
}

}  // namespace

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

WorkerPool::WorkerPool(const std::string& name, int workers, int max_queue)
    : policy_(workers, max_queue) {
  constexpr size_t kMostNameBytes = 15;
  for (int worker = 0; worker < workers; ++worker) {
    threads_.emplace_back([this, worker] { Work(worker); });
    pthread_setname_np(threads_.back().native_handle(), name.substr(0, kMostNameBytes).c_str());
  }
}

WorkerPool::~WorkerPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

absl::Status WorkerPool::Submit(std::shared_ptr<Task> task, const Ticket& ticket) {
  const double now = Now();
  Lock lock(mutex_);
  HP_ASSIGN_OR_RETURN(const Policy::TaskId id, policy_.Submit(ticket, now));
  task->id_ = id;
  tasks_.emplace(id, std::move(task));
  Recruit(lock, /*is_new=*/true);
  return absl::OkStatus();
}

absl::Status WorkerPool::RunOrSubmit(std::shared_ptr<Task> task, Ticket ticket,
                                     double one_thread_seconds) {
  constexpr double kBriefSeconds = 5e-6;
  constexpr double kMostSecondsHere = 10 * kBriefSeconds;
  const double start = Now();
  if (one_thread_seconds <= kBriefSeconds && start < ticket.deadline) {
    const double end = std::min(start + kMostSecondsHere, ticket.deadline);
    TileResult turn = task->RunTile(/*worker=*/0);
    while (turn == TileResult::kRan && Now() < end) turn = task->RunTile(/*worker=*/0);
    if (turn == TileResult::kFinished) {
      task->OnFinished();
      return absl::OkStatus();
    }
    // It is not refused halfway for having been slow.
    ticket.admitted |= turn == TileResult::kRan;
  }
  return Submit(std::move(task), ticket);
}

void WorkerPool::Wake(Task& task) {
  ++task.wakes_;
  if (!task.parked_) return;
  Lock lock(mutex_);
  task.parked_ = false;
  policy_.Wake(task.id_);
  Recruit(lock, /*is_new=*/false);
}

void WorkerPool::Expedite(Task& task) {
  Lock lock(mutex_);
  ++task.wakes_;
  task.parked_ = false;
  policy_.Expedite(task.id_);
  Recruit(lock, /*is_new=*/true);
}

double WorkerPool::ExpectedWait(const Ticket& ticket) const {
  const std::lock_guard lock(mutex_);
  return policy_.ExpectedWait(ticket);
}

int WorkerPool::queue_depth() const {
  const std::lock_guard lock(mutex_);
  return policy_.queue_depth();
}

bool WorkerPool::empty() const {
  const std::lock_guard lock(mutex_);
  return policy_.empty();
}

void WorkerPool::Recruit(Lock& lock, bool is_new) {
  const bool has_work = policy_.has_work();
  has_work_.store(has_work, std::memory_order_relaxed);
  queue_depth_.store(policy_.queue_depth(), std::memory_order_relaxed);
  // Whoever comes recruits the next, so no more are woken than find work. Two may be under way,
  // which fills a large pool in logarithmic time.
  const int coming = wakes_under_way_ + (has_spinner_ ? 1 : 0);
  const bool wake = has_work && sleepers_ > wakes_under_way_ && coming < (is_new ? 1 : 2);
  if (wake) ++wakes_under_way_;
  if (has_work && is_new && !wake && coming == 0) {
    yield_wanted_.store(true, std::memory_order_relaxed);
  }
  lock.unlock();
  if (wake) wake_.notify_one();
}

void WorkerPool::Work(int worker) {
  Lock lock(mutex_);
  bool just_worked = false;
  while (!stopping_ || !policy_.empty()) {
    const double now = Now();
    const std::optional<Policy::Turn> turn = policy_.BeginTurn(now);
    if (turn) {
      TakeTurn(lock, *turn, now, worker);
    } else {
      WaitForWork(lock, /*spin=*/just_worked && !has_spinner_);
    }
    just_worked = turn.has_value();
  }
  wake_.notify_all();
}

void WorkerPool::WaitForWork(Lock& lock, bool spin) {
  has_work_.store(false, std::memory_order_relaxed);
  if (spin) {
    has_spinner_ = true;
    lock.unlock();
    SpinUntil([&] { return has_work_.load(std::memory_order_relaxed); }, kSpinForTasks);
    lock.lock();
    has_spinner_ = false;
    return;
  }
  ++sleepers_;
  wake_.wait(lock, [&] { return wakes_under_way_ > 0 || (stopping_ && policy_.empty()); });
  --sleepers_;
  if (wakes_under_way_ > 0) --wakes_under_way_;
}

void WorkerPool::TakeTurn(Lock& lock, const Policy::Turn& turn, double start, int worker) {
  std::shared_ptr<Task> task = tasks_.at(turn.task);
  Recruit(lock, /*is_new=*/false);
  if (turn.expired) task->Cancel(absl::DeadlineExceededError("the call's deadline has passed"));
  TurnEnd end = RunTiles(*task, start, worker);
  if (end.outcome == Policy::Outcome::kFinished && !task->finished_.exchange(true)) {
    task->OnFinished();
  }
  const double seconds = Now() - start;

  lock.lock();
  task->parked_ = end.outcome == Policy::Outcome::kParked;
  if (task->parked_ && task->wakes_ != end.wakes) {
    task->parked_ = false;
    end.outcome = Policy::Outcome::kYielded;
  }
  if (!policy_.EndTurn(turn, end.outcome, seconds)) {
    task.reset();
    return;
  }
  tasks_.erase(turn.task);
  lock.unlock();
  task.reset();  // may free much memory
  lock.lock();
}

WorkerPool::TurnEnd WorkerPool::RunTiles(Task& task, double start, int worker) {
  const auto wanted_elsewhere = [&] {
    return queue_depth_.load(std::memory_order_relaxed) > 1 &&
           has_work_.load(std::memory_order_relaxed);
  };
  while (true) {
    const uint64_t wakes = task.wakes_;
    switch (task.RunTile(worker)) {
      case TileResult::kFinished:
        return {Policy::Outcome::kFinished};
      case TileResult::kWaitingForCaller:
        return {Policy::Outcome::kParked, wakes};
      case TileResult::kWaitingForTiles:
        SpinUntil([&] { return task.worth_a_turn() || wanted_elsewhere(); }, kSpinForTiles);
        if (!task.worth_a_turn()) return {Policy::Outcome::kParked, wakes};
        break;
      case TileResult::kRan:
        break;
    }
    const bool asked = yield_wanted_.load(std::memory_order_relaxed) &&
                       yield_wanted_.exchange(false, std::memory_order_relaxed);
    if (asked || Now() - start >= Policy::kQuantum) return {Policy::Outcome::kYielded};
  }
}

}  // namespace halfpipe
