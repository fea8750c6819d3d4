// The end of a call's life: taking turns with other writers and with readers, storing, and running
// again.
#include <atomic>
#include <tuple>
#include <utility>

#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "server/durable/durable_store.h"
#include "server/engine/call.h"

namespace halfpipe {
namespace {

// A wait that takes no thread, and that ends like any other task if its call is cancelled.
class WaitTask final : public SerialTask {
 public:
  WaitTask(double wake_time, Finished finished)
      : SerialTask(std::move(finished)), wake_time_(wake_time) {}

  // The pool must be told to wake the task after this.
  void Release() { released_ = true; }

  TileResult RunTile(int /*worker*/) override {
    const bool is_over = released_ || !status().ok() || Now() >= wake_time_;
    return is_over ? TileResult::kFinished : TileResult::kWaitingForCaller;
  }
  double wake_time() const override { return wake_time_; }

 private:
  const double wake_time_;
  std::atomic<bool> released_ = false;
};

}  // namespace

absl::Status Call::Await(absl::FunctionRef<void(std::function<void()>)> subscribe, bool admitted,
                         std::function<absl::Status()> next, double wake_time) {
  // The call goes on from a worker, since the writer before it may end in any thread, and a line
  // of short calls would otherwise run nested in that one.
  const auto wait = std::make_shared<WaitTask>(
      wake_time,
      [self = shared_from_this(), start = Now(), next = std::move(next)](absl::Status go) mutable {
        self->waited_seconds_ += Now() - start;
        if (go.ok()) go = next();
        next = nullptr;  // frees the request before the adapter is told
        self->ReportIfError(std::move(go));
      });
  WorkerPool& pool = engine_.dispatcher_.cpu().pool;
  HP_RETURN_IF_ERROR(Adopt(wait, pool));
  subscribe([weak = std::weak_ptr(wait), &pool] {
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

absl::Status Call::AwaitTurn(bool admitted, std::function<absl::Status()> next) {
  return Await([this](std::function<void()> notify) { place_->OnTurn(std::move(notify)); },
               admitted, std::move(next));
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
  reads_.Retain(bound.StoragesStored(/*with_replaced=*/true));
  // Before any copying: an append to an outdated version would find its place taken, and fork.
  if (absl::Status conflict = bound.CheckCurrent(engine_.store_); !conflict.ok()) {
    return Rerun(bound, std::move(conflict));
  }
  MutexLock lock(mutex_);
  std::vector<TensorHandle> kept = std::exchange(results_.kept, {});
  lock.Unlock();
  HP_ASSIGN_OR_RETURN(writes_,
                      bound.MakeWrites(std::exchange(kept, {}), engine_.budget_, engine_.locks_));
  return CopyRows(bound, /*stalled_seconds=*/0);
}

absl::Status Call::Copy(bool can_cancel, std::function<absl::Status()> next) {
  if (writes_.bytes_left() <= CopyTask::kTileBytes) {
    writes_.CopySome(CopyTask::kTileBytes);
    return next();
  }
  const auto copy = std::make_shared<CopyTask>(
      writes_, [self = shared_from_this(), next = std::move(next)](absl::Status go) {
        self->ReportIfError(go.ok() ? next() : std::move(go));
      });
  WorkerPool& pool = engine_.dispatcher_.cpu().pool;
  if (can_cancel) HP_RETURN_IF_ERROR(Adopt(copy, pool));
  return pool.Submit(copy, {caller_.client, copy->seconds(), can_cancel ? caller_.deadline : kNever,
                            /*max_workers=*/1, /*admitted=*/true});
}

absl::Status Call::CopyRows(BoundRequest& bound, double stalled_seconds) {
  return Copy(/*can_cancel=*/true,
              [this, &bound, stalled_seconds] { return AwaitReaders(bound, stalled_seconds); });
}

absl::Status Call::AwaitReaders(BoundRequest& bound, double stalled_seconds) {
  constexpr double kSecondsBetweenLooks = 0.005;
  const auto lock_tables = [this] {
    StorageLocks::Storages tables;
    for (const Patch* patch : writes_.PatchesInPlace()) tables.push_back(patch->storage());
    overwrites_.Request(std::move(tables));
  };
  lock_tables();
  // This comes first, since a reader may give a table another name before it lets go.
  const bool is_granted = overwrites_.is_granted();
  const Engine::Options& options = engine_.options_;
  bool is_stalled = false;
  for (Patch* patch : writes_.PatchesInPlace()) {
    if (engine_.store_.IsShared(patch->storage())) {
      HP_RETURN_IF_ERROR(patch->Fork(engine_.budget_, "another name shares them"));
    } else if (!is_granted && overwrites_.WaitsForStalledReader(patch->storage())) {
      is_stalled = true;
      if (stalled_seconds < options.seconds_before_copying) continue;
      const absl::Status forked =
          patch->Fork(engine_.budget_, "a call that reads them is waiting for its client");
      if (stalled_seconds >= options.seconds_before_refusing) HP_RETURN_IF_ERROR(forked);
    }
  }
  if (writes_.bytes_left() > 0) {
    lock_tables();  // Readers may share a table that is only being copied.
    return CopyRows(bound, stalled_seconds);
  }
  if (is_granted) return Store(bound);
  const double start = Now();
  return Await([this](std::function<void()> notify) { overwrites_.OnGranted(std::move(notify)); },
               /*admitted=*/true,
               [=, this, &bound] {
                 return AwaitReaders(bound, stalled_seconds + (is_stalled ? Now() - start : 0));
               },
               start + kSecondsBetweenLooks);
}

absl::Status Call::Store(BoundRequest& bound) {
  std::vector<TensorStore::Write> writes = writes_.Finish();
  durable::DurableStore* const durable = engine_.durable_.get();
  MutexLock lock(mutex_);
  HP_RETURN_IF_ERROR(status_);
  // Under the lock, so that a cancel either comes first or finds the call stored.
  std::optional<absl::Status> status =
      durable != nullptr ? durable->CommitInMemory(writes, bound.ttl())
                         : engine_.store_.Commit(std::exchange(writes, {}), bound.ttl());
  if (status && status->ok()) Enter(Phase::kStored);
  lock.Unlock();
  return status ? AfterStore(bound, *std::move(status)) : StoreDurably(bound, std::move(writes));
}

absl::Status Call::StoreDurably(BoundRequest& bound, std::vector<TensorStore::Write> writes) {
  durable::DurableStore::Request request{std::move(writes), bound.ttl()};
  for (const Patch* patch : writes_.PatchesInPlace()) {
    request.patches.emplace(patch->storage(), patch->changes());
  }
  request.wanted = [this] {
    const MutexLock lock(mutex_);
    return status_;
  };
  request.seal = [this] {
    const MutexLock lock(mutex_);
    if (status_.ok()) Enter(Phase::kStored);
    return status_;
  };
  request.done = [self = shared_from_this(), &bound](absl::Status stored) {
    self->ReportIfError(self->AfterStore(bound, std::move(stored)));
  };
  MutexLock lock(mutex_);
  request.draft = std::exchange(draft_, nullptr);
  lock.Unlock();
  engine_.durable_->Commit(std::move(request));
  return absl::OkStatus();
}

absl::Status Call::AfterStore(BoundRequest& bound, absl::Status stored) {
  if (absl::IsAborted(stored)) return Rerun(bound, std::move(stored));
  HP_RETURN_IF_ERROR(stored);
  // The new versions have their names, but `overwrites_` keeps readers away until they are whole.
  return Copy(/*can_cancel=*/false, [this, &bound] {
    engine_.PlanAhead(caller_, bound);
    Report(absl::OkStatus());
    return absl::OkStatus();
  });
}

absl::Status Call::Rerun(BoundRequest& bound, absl::Status conflict) {
  if (bound.streams_elements()) return conflict;
  HP_DCHECK(place_ && place_->has_turn());
  writes_ = {};
  overwrites_.Release();
  reads_.Release();
  // Without this, a stream of plain stores could make the call run again for ever.
  place_->MakeExclusive();
  ++engine_.reruns_;
  conflict_ = std::move(conflict);
  is_admitted_ = true;
  MutexLock lock(mutex_);
  HP_RETURN_IF_ERROR(status_);
  Enter(Phase::kPlanning);
  std::shared_ptr<BoundRequest> old = std::move(bound_);
  auto rest = std::make_tuple(std::move(job_), std::exchange(results_, {}), std::move(draft_));
  lock.Unlock();
  rest = {};
  observer_->OnRerun();
  ChargedRequest charged = old->Unbind(engine_.budget_);
  old = nullptr;
  return FindPlan(std::move(charged));
}

}  // namespace halfpipe
