#include "server/schedule/worker_pool.h"

#include <pthread.h>

#include <algorithm>
#include <chrono>
#include <optional>
#include <utility>

#include "kernels/base/check.h"

namespace halfpipe {
namespace {

// The longest spins: while waiting for other workers' tiles, and for a new task.
constexpr double kSpinForTiles = 500e-6;
constexpr double kSpinForTasks = 1e-3;
// A worker waits this long for tiles in any case, even if another task has work. That is often just
// another member of the same cohort, and switching costs about as much.
constexpr double kBriefSpin = 30e-6;

// Returns whether `done` came true. Yields the core regularly, as gRPC's threads may need it.
template <typename Condition>
bool SpinUntil(const Condition& done, double seconds) {
  constexpr int kPausesPerYield = 64;
  const double end = Now() + seconds;
  do {
    for (int i = 0; i < kPausesPerYield; ++i) {
      if (done()) return true;
      CpuRelax();
    }
    std::this_thread::yield();
  } while (Now() < end);
  return false;
}

std::chrono::steady_clock::time_point TimePointAt(double time) {
  using Clock = std::chrono::steady_clock;
  return Clock::time_point(std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(time)));
}

}  // namespace

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

WorkerPool::WorkerPool(const std::string& name, int workers, int max_queue, Spinning spinning)
    : spinning_(spinning), policy_(workers, max_queue) {
  constexpr size_t kMostNameBytes = 15;
  for (int worker = 0; worker < workers; ++worker) {
    threads_.emplace_back([this, worker] { Work(worker); });
    pthread_setname_np(threads_.back().native_handle(), name.substr(0, kMostNameBytes).c_str());
  }
}

WorkerPool::~WorkerPool() {
  {
    const MutexLock lock(mutex_);
    stopping_ = true;
  }
  wake_.NotifyAll();
  for (std::thread& thread : threads_) thread.join();
}

absl::Status WorkerPool::Submit(std::shared_ptr<Task> task, const Ticket& ticket) {
  const double now = Now();
  mutex_.Lock();
  const absl::StatusOr<Policy::TaskId> id = policy_.Submit(ticket, now);
  if (!id.ok()) {
    mutex_.Unlock();
    return id.status();
  }
  HP_DCHECK(IdOf(*task) == 0);  // a task is submitted once
  IdOf(*task) = *id;
  tasks_.emplace(*id, std::move(task));
  RecruitAndUnlock(/*is_new=*/true);
  return absl::OkStatus();
}

absl::Status WorkerPool::RunOrSubmit(std::shared_ptr<Task> task, Ticket ticket,
                                     double one_thread_seconds) {
  constexpr double kBriefSeconds = 5e-6;
  constexpr double kMostSecondsHere = 10 * kBriefSeconds;
  const double start = Now();
  if (one_thread_seconds <= kBriefSeconds && start < ticket.deadline) {
    const double end = std::min(start + kMostSecondsHere, ticket.deadline);
    TileResult result = task->RunTile(/*worker=*/0);
    while (result == TileResult::kRan && Now() < end) result = task->RunTile(/*worker=*/0);
    if (result == TileResult::kFinished) {
      task->OnFinished();
      return absl::OkStatus();
    }
    // A task that only ran out of time here has begun, so admission control must not refuse it.
    ticket.admitted |= result == TileResult::kRan;
  }
  return Submit(std::move(task), ticket);
}

void WorkerPool::Wake(Task& task) {
  ++task.wakes_;
  if (!task.parked_) return;
  mutex_.Lock();
  Unpark(task);
  RecruitAndUnlock(/*is_new=*/false);
}

void WorkerPool::Unpark(Task& task) {
  task.parked_ = false;
  policy_.Wake(IdOf(task));
}

void WorkerPool::RingAlarms(double now) {
  while (!alarms_.empty() && alarms_.begin()->first <= now) {
    const auto task = tasks_.find(alarms_.extract(alarms_.begin()).mapped());
    if (task == tasks_.end()) continue;
    ++task->second->wakes_;
    Unpark(*task->second);
  }
}

void WorkerPool::Expedite(Task& task) {
  mutex_.Lock();
  ++task.wakes_;
  task.parked_ = false;
  policy_.Expedite(IdOf(task));
  RecruitAndUnlock(/*is_new=*/true);
}

double WorkerPool::ExpectedWait(const Ticket& ticket) const {
  const MutexLock lock(mutex_);
  return policy_.ExpectedWait(ticket);
}

int WorkerPool::queue_depth() const {
  const MutexLock lock(mutex_);
  return policy_.queue_depth();
}

bool WorkerPool::empty() const {
  const MutexLock lock(mutex_);
  return policy_.empty();
}

void WorkerPool::RecruitAndUnlock(bool is_new) {
  const bool has_work = policy_.has_work();
  has_work_.store(has_work, std::memory_order_relaxed);
  queue_depth_.store(policy_.queue_depth(), std::memory_order_relaxed);
  // Each worker that takes a turn recruits the next, so no more are woken than find work. Two
  // wake-ups may be in flight, which fills a large pool in logarithmic time.
  const int coming = wakes_under_way_ + (has_spinner_ ? 1 : 0);
  const bool wake = has_work && sleepers_ > wakes_under_way_ && coming < (is_new ? 1 : 2);
  if (wake) ++wakes_under_way_;
  if (has_work && is_new && !wake && coming == 0) {
    yield_wanted_.store(true, std::memory_order_relaxed);
  }
  mutex_.Unlock();
  if (wake) wake_.NotifyOne();
}

void WorkerPool::Work(int worker) {
  const MutexLock lock(mutex_);
  std::optional<double> busy_since;
  while (!is_drained()) {
    const double now = Now();
    RingAlarms(now);
    const std::optional<Policy::Turn> turn = policy_.BeginTurn(now);
    if (turn) {
      busy_since = busy_since.value_or(now);
      TakeTurn(*turn, now, worker);
      continue;
    }
    // A caller often comes straight back. Waiting for it costs at most a tenth of the work done.
    const bool spins = spinning_ == Spinning::kFreely && busy_since && !has_spinner_;
    WaitForWork(spins ? std::clamp((now - *busy_since) / 10, kBriefSpin, kSpinForTasks) : 0);
    busy_since.reset();
  }
  wake_.NotifyAll();
}

void WorkerPool::WaitForWork(double spin_seconds) {
  has_work_.store(false, std::memory_order_relaxed);
  if (spin_seconds > 0) {
    if (!alarms_.empty()) spin_seconds = std::min(spin_seconds, alarms_.begin()->first - Now());
    has_spinner_ = true;
    {
      const MutexUnlock unlock(mutex_);
      SpinUntil([&] { return has_work_.load(std::memory_order_relaxed); }, spin_seconds);
    }
    has_spinner_ = false;
    return;
  }
  ++sleepers_;
  while (wakes_under_way_ == 0 && !is_drained()) {
    if (alarms_.empty()) {
      wake_.Wait(mutex_);
    } else if (!wake_.WaitUntil(mutex_, TimePointAt(alarms_.begin()->first))) {
      break;
    }
  }
  --sleepers_;
  if (wakes_under_way_ > 0) --wakes_under_way_;
  HP_DCHECK(wakes_under_way_ <= sleepers_);
}

void WorkerPool::TakeTurn(const Policy::Turn& turn, double start, int worker) {
  std::shared_ptr<Task> task = tasks_.at(turn.task);
  RecruitAndUnlock(/*is_new=*/false);
  if (turn.expired) task->Cancel(absl::DeadlineExceededError("the call's deadline has passed"));
  TurnEnd end = RunTiles(*task, start, worker);
  if (end.outcome == Policy::Outcome::kFinished && !task->finished_.exchange(true)) {
    task->OnFinished();
  }
  const double seconds = Now() - start;

  mutex_.Lock();
  task->parked_ = end.outcome == Policy::Outcome::kParked;
  if (task->parked_ && task->wakes_ != end.wakes) {
    task->parked_ = false;
    end.outcome = Policy::Outcome::kYielded;
  }
  if (const double time = task->wake_time(); task->parked_ && time != kNever) {
    alarms_.emplace(time, turn.task);
  }
  if (!policy_.EndTurn(turn, end.outcome, seconds)) {
    task.reset();
    return;
  }
  tasks_.erase(turn.task);
  const MutexUnlock unlock(mutex_);
  task.reset();  // may free much memory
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
        if (SpinUntil([&] { return task.worth_a_turn(); }, kBriefSpin)) break;
        if (spinning_ == Spinning::kFreely) {
          SpinUntil([&] { return task.worth_a_turn() || wanted_elsewhere(); }, kSpinForTiles);
        }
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
