// The end of a call's life: taking turns with other writers, storing, and running again.
#include <atomic>
#include <tuple>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "server/engine/call.h"

namespace halfpipe {
namespace {

// A wait that takes no thread, and that ends like any other task if its call is cancelled.
class WaitTask final : public SerialTask {
 public:
  using SerialTask::SerialTask;

  // The pool must be told to wake the task after this.
  void Release() { released_ = true; }

  TileResult RunTile(int /*worker*/) override {
    return released_ || !status().ok() ? TileResult::kFinished : TileResult::kWaitingForCaller;
  }

 private:
  std::atomic<bool> released_ = false;
};

}  // namespace

absl::Status Call::AwaitTurn(bool admitted, std::function<absl::Status()> next) {
  // The call goes on from a worker, since the writer before it may end in any thread, and a line
  // of short calls would otherwise run nested in that one.
  const auto wait = std::make_shared<WaitTask>(
      [self = shared_from_this(), start = Now(), next = std::move(next)](absl::Status go) mutable {
        self->waited_seconds_ += Now() - start;
        if (go.ok()) go = next();
        next = nullptr;  // frees the request before the adapter is told
        self->ReportIfError(std::move(go));
      });
  WorkerPool& pool = engine_.dispatcher_.cpu().pool;
  HP_RETURN_IF_ERROR(Adopt(wait, pool));
  place_->OnTurn([weak = std::weak_ptr(wait), &pool] {
    const std::shared_ptr<WaitTask> task = weak.lock();
    if (task == nullptr) return;
    task->Release();
    pool.Wake(*task);
  });
  is_admitted_ = true;
  absl::Status status =
      pool.Submit(wait, {caller_.client, 0, caller_.deadline, /*max_workers=*/1, admitted});
  if (!status.ok()) {
    wait->Cancel(std::move(status));
    wait->OnFinished();
  }
  return absl::OkStatus();
}

void Call::Commit(std::shared_ptr<Observer> observer) {
  MutexLock lock(mutex_);
  if (phase_ != Phase::kComputed) {
    const absl::Status status =
        phase_ == Phase::kEnded
            ? status_
            : absl::InternalError("a call was committed before it was computed");
    lock.Unlock();
    return observer->OnCommitted(status);
  }
  Enter(Phase::kCommitting);
  BoundRequest& bound = *bound_;
  lock.Unlock();
  observer_ = std::move(observer);
  ReportIfError(BeginCommit(bound));
}

absl::Status Call::BeginCommit(BoundRequest& bound) {
  HP_RETURN_IF_ERROR(bound.CheckInputsArrived());
  if (bound.stores().empty()) {
    Report(absl::OkStatus());
    return absl::OkStatus();
  }
  if (!place_) {
    const std::vector<std::string> names = bound.StoredNames();
    if (bound.is_update() || engine_.writers_.IsHeldExclusively(names)) {
      place_.emplace(engine_.writers_, names);
    }
  }
  if (!place_ || place_->has_turn()) return PrepareWrites(bound);
  return AwaitTurn(/*admitted=*/true, [this, &bound] { return PrepareWrites(bound); });
}

absl::Status Call::PrepareWrites(BoundRequest& bound) {
  // Before any copying: an append to an outdated version would find its place taken, and fork.
  if (absl::Status conflict = bound.CheckCurrent(engine_.store_); !conflict.ok()) {
    return Rerun(bound, std::move(conflict));
  }
  MutexLock lock(mutex_);
  std::vector<TensorHandle> kept = std::exchange(results_.kept, {});
  lock.Unlock();
  HP_ASSIGN_OR_RETURN(writes_, bound.MakeWrites(std::exchange(kept, {}), engine_.budget_));
  if (writes_.bytes_left() <= CopyTask::kTileBytes) {
    writes_.CopySome(CopyTask::kTileBytes);
    return Store(bound);
  }
  const auto copy =
      std::make_shared<CopyTask>(writes_, [self = shared_from_this(), &bound](absl::Status go) {
        self->ReportIfError(go.ok() ? self->Store(bound) : std::move(go));
      });
  WorkerPool& pool = engine_.dispatcher_.cpu().pool;
  HP_RETURN_IF_ERROR(Adopt(copy, pool));
  return pool.Submit(copy, {caller_.client, copy->seconds(), caller_.deadline, /*max_workers=*/1,
                            /*admitted=*/true});
}

absl::Status Call::Store(BoundRequest& bound) {
  std::vector<TensorStore::Write> writes = std::exchange(writes_, {}).Finish();
  MutexLock lock(mutex_);
  HP_RETURN_IF_ERROR(status_);
  // Under the lock, so that a cancel either comes first or finds the call stored.
  absl::Status status = engine_.store_.Commit(std::move(writes), bound.ttl());
  if (status.ok()) Enter(Phase::kStored);
  lock.Unlock();
  if (absl::IsAborted(status)) return Rerun(bound, std::move(status));
  if (status.ok()) engine_.PlanAhead(caller_, bound);
  Report(std::move(status));
  return absl::OkStatus();
}

absl::Status Call::Rerun(BoundRequest& bound, absl::Status conflict) {
  if (bound.streams_elements()) return conflict;
  HP_DCHECK(place_ && place_->has_turn());
  // Without this, a stream of plain stores could make the call run again for ever.
  place_->MakeExclusive();
  ++engine_.reruns_;
  conflict_ = std::move(conflict);
  is_admitted_ = true;
  MutexLock lock(mutex_);
  HP_RETURN_IF_ERROR(status_);
  Enter(Phase::kPlanning);
  std::shared_ptr<BoundRequest> old = std::move(bound_);
  auto rest = std::make_tuple(std::move(job_), std::exchange(results_, {}));
  lock.Unlock();
  rest = {};
  observer_->OnRerun();
  ChargedRequest charged = old->Unbind(engine_.budget_);
  old = nullptr;
  return FindPlan(std::move(charged));
}

}  // namespace halfpipe
