#include "server/engine/call.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/check.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/content_name.h"
#include "server/durable/durable_store.h"
#include "server/engine/content_check.h"
#include "server/engine/profile/call_profile.h"

namespace halfpipe {
namespace {

Call::Effect EffectOf(const BoundRequest& bound) {
  if (bound.stores().empty()) return Call::Effect::kNone;
  return bound.is_update() ? Call::Effect::kUpdate : Call::Effect::kStore;
}

std::vector<ContentCheck::Claim> ContentClaims(const BoundRequest& bound,
                                               const std::vector<TensorHandle>& kept) {
  std::vector<ContentCheck::Claim> claims;
  for (const BoundRequest::Store& store : bound.stores()) {
    if (!absl::StartsWith(store.name, kContentNamePrefix)) continue;
    if (store.input == nullptr) {
      claims.push_back({store.name, kept[store.output]});
    } else {
      claims.push_back({store.name, store.input->handle, &store.input->arrived});
    }
  }
  return claims;
}

}  // namespace

bool Call::CanFollow(Phase from, Phase to) {
  switch (to) {
    case Phase::kPlanning:
    case Phase::kStored:
      return from == Phase::kCommitting;
    case Phase::kAdmitted:
      return from == Phase::kPlanning || from == Phase::kRunning;
    case Phase::kRunning:
      return from == Phase::kAdmitted;
    case Phase::kStreaming:
      return from == Phase::kRunning;
    case Phase::kVerifying:
      return from == Phase::kRunning || from == Phase::kStreaming;
    case Phase::kComputed:
      return from == Phase::kVerifying;
    case Phase::kCommitting:
      return from == Phase::kComputed;
    case Phase::kEnded:
      return from != Phase::kEnded;
  }
  HP_UNREACHABLE();
}

void Call::Enter(Phase next) {
  HP_DCHECK(CanFollow(phase_, next));
  phase_ = next;
}

void Call::Start(Request request, std::shared_ptr<Observer> observer) {
  ++engine_.active_calls_;
  observer_ = std::move(observer);
  insists_on_device_ = !request.device.empty();
  ReportIfError(Begin(std::move(request)));
}

absl::Status Call::Begin(Request request) {
  HP_ASSIGN_OR_RETURN(ChargedRequest charged,
                      Charge(std::move(request), engine_.store_, engine_.budget_));
  return FindPlan(std::move(charged));
}

absl::Status Call::FindPlan(ChargedRequest charged) {
  // Names that come and go could make a prefix's reader start over without end. So it locks before
  // it looks, and keeps that one snapshot through any compile.
  const bool reads_prefix = !charged.request.read_prefix.empty();
  if (reads_prefix) reads_.Request(StorageLocks::Everything());
  if (reads_prefix && !reads_.is_granted()) {
    return Await([this](std::function<void()> notify) { reads_.OnGranted(std::move(notify)); },
                 is_admitted_,
                 [this, waiting = std::make_shared<ChargedRequest>(std::move(charged))] {
                   return FindPlan(std::move(*waiting));
                 });
  }
  writes_seen_ = engine_.locks_.writes();
  std::optional<Snapshot> snapshot = engine_.store_.snapshot();
  if (reads_prefix) {
    HP_ASSIGN_OR_RETURN(auto storages, ExpandPrefix(charged, *snapshot, engine_.budget_));
    reads_.Request(std::move(storages));
  }
  if (HasResidentInputs(charged.request, *snapshot)) {
    HP_ASSIGN_OR_RETURN(const InputTypes types, TypesOfInputs(charged.request, *snapshot));
    Storing storing = StoringOf(charged.request);
    std::shared_ptr<const Plan> plan;
    do {
      plan = engine_.plans_.Find(charged.request.program, types, *snapshot, storing);
    } while (plan != nullptr && DropPatchesOfCopies(charged.request, *plan, storing));
    if (plan != nullptr) return Bind(std::move(charged), std::move(plan), snapshot);
  }
  if (!reads_prefix) snapshot.reset();
  const std::shared_ptr<Call> self = shared_from_this();
  engine_.compiles_.Submit(
      {.caller = caller_,
       .attempt =
           [self, waiting = std::make_shared<ChargedRequest>(std::move(charged)),
            moment = std::exchange(snapshot, {})](const auto& checkpoint) {
             return self->Compile(*waiting, moment, checkpoint);
           },
       .on_error = std::bind_front(&Call::Report, self),
       .on_queued = std::bind_front(&Call::Adopt, self)});
  return absl::OkStatus();
}

absl::Status Call::Compile(ChargedRequest& waiting, const std::optional<Snapshot>& moment,
                           const CompileQueue::Checkpoint& checkpoint) {
  const auto wanted = [&] {
    const MutexLock lock(mutex_);
    return status_.ok() ? checkpoint() : status_;
  };
  HP_ASSIGN_OR_RETURN(Engine::Planned planned, engine_.PlanFor(waiting.request, wanted, moment));
  auto& [plan, snapshot] = planned;
  // The call pays for a new plan, because the cache may evict it or never keep it.
  HP_ASSIGN_OR_RETURN(Reservation more,
                      engine_.budget_.Reserve(plan->footprint_bytes(), "the program's plan"));
  waiting.charge.Join(std::move(more));
  return Bind(std::move(waiting), std::move(plan), snapshot);
}

absl::Status Call::Bind(ChargedRequest charged, std::shared_ptr<const Plan> plan,
                        std::optional<Snapshot>& snapshot) {
  HP_ASSIGN_OR_RETURN(auto bound,
                      BoundRequest::Bind(std::move(charged), std::move(plan), *snapshot));
  snapshot.reset();  // it pins every resident tensor
  // A call that waits holds no version, since those are out of date by the time that it goes on.
  const auto start_over = [&]() -> std::function<absl::Status()> {
    const auto waiting = std::make_shared<ChargedRequest>(bound->Unbind(engine_.budget_));
    bound = nullptr;
    return [this, waiting] { return FindPlan(std::move(*waiting)); };
  };
  if (!place_ && bound->is_update() && !bound->waits_for_client()) {
    place_.emplace(engine_.writers_, bound->StoredNames());
    if (!place_->has_turn()) {
      reads_.Release();  // The writer before it may be waiting for that.
      return AwaitTurn(is_admitted_, start_over());
    }
    if (!bound->CheckCurrent(engine_.store_).ok()) return start_over()();
  }
  // Unless it held the storages already, rows may have been overwritten since the snapshot.
  const bool held = reads_.Request(bound->StoragesRead());
  if (held || (reads_.is_granted() && engine_.locks_.writes() == writes_seen_)) {
    return Admit(std::move(bound));
  }
  return Await([this](std::function<void()> notify) { reads_.OnGranted(std::move(notify)); },
               is_admitted_, start_over());
}

absl::Status Call::Admit(std::shared_ptr<BoundRequest> bound) {
  const Plan& plan = *bound->job().plan;
  std::vector<Output> outputs;
  double download_bytes = 0;  // if it runs on a GPU
  for (const int index : bound->returned()) {
    const Plan::Output& output = plan.outputs[index];
    outputs.push_back({index, ReplyName(bound->request(), output), output.type});
    if (bound->keeps(index)) download_bytes += static_cast<double>(output.type.bytes());
  }
  for (const BoundRequest::Store& store : bound->stores()) {
    if (!bound->NeedsOnHost(store)) continue;
    for (const int index : BoundRequest::OutputsOf(store)) {
      download_bytes += static_cast<double>(plan.outputs[index].buffer_type().bytes());
    }
  }
  const bool is_rerun = !conflict_.ok();
  // A stream's client has been told the types already.
  if (is_rerun && bound->request().delivery == Delivery::kStream && outputs != outputs_) {
    return conflict_;
  }
  outputs_ = std::move(outputs);
  if (bound->request().profile) {
    HP_ASSIGN_OR_RETURN(profile_, CallProfile::Make(plan, engine_.budget_));
    const MutexLock lock(mutex_);
    stats_.profile = profile_;
  }
  HP_RETURN_IF_ERROR(observer_->OnPlanned(outputs_, EffectOf(*bound)));

  Dispatcher& dispatcher = engine_.dispatcher_;
  HP_ASSIGN_OR_RETURN(
      const Dispatcher::Placement placement,
      dispatcher.Place(bound->job(), download_bytes, bound->request().device, caller_));
  const bool on_host = placement.device_queue == &dispatcher.cpu();
  HP_RETURN_IF_ERROR(
      bound->Reserve(engine_.budget_, bound->BytesNeeded(placement.estimate, on_host)));
  HP_ASSIGN_OR_RETURN(auto room, bound->Allocate());
  bound->LockReturned(engine_.locks_);
  BoundRequest& admitted = *bound;
  {
    const MutexLock lock(mutex_);
    Enter(Phase::kAdmitted);
    bound_ = std::move(bound);
    stats_.kernel_count = plan.kernel_count();
  }
  if (!is_rerun) observer_->OnAdmitted(std::exchange(room, {}));
  launch_time_ = Now();
  return Launch(admitted, placement);
}

absl::Status Call::Launch(BoundRequest& bound, const Dispatcher::Placement& placement) {
  device_queue_ = placement.device_queue;
  const auto task = std::make_shared<JobTask>(
      placement, profile_ != nullptr ? profile_->Measuring(bound.job()) : bound.job(),
      JobTask::Events{[observer = observer_] { observer->OnPieceReady(); },
                      [self = shared_from_this(), &bound](JobTask& finished) {
                        self->ReportIfError(self->AfterJob(bound, finished));
                      }});
  HP_RETURN_IF_ERROR(Adopt(task, device_queue_->pool));
  {
    const MutexLock lock(mutex_);
    Enter(Phase::kRunning);
    job_ = task;
    stats_.device = device_queue_->device.description().name;
  }
  if (bound.waits_for_client()) {
    reads_.SetStallCheck([weak = std::weak_ptr(task)] {
      const std::shared_ptr<JobTask> job = weak.lock();
      return job != nullptr && job->execution().waits_for_caller();
    });
  }
  // Tell the job about the elements that arrived before `job_` was set.
  for (const auto& [name, input] : bound.inputs()) {
    if (input.arrives_later && input.arrived > 0) InputArrived(name, input.arrived);
  }
  const Ticket ticket{.client = caller_.client,
                      .seconds = placement.estimate.seconds,
                      .deadline = caller_.deadline,
                      .max_workers = placement.estimate.max_workers,
                      .admitted = std::exchange(is_admitted_, true)};
  return JobTask::Start(task, ticket);
}

absl::Status Call::AfterJob(BoundRequest& bound, JobTask& job) {
  {
    const MutexLock lock(mutex_);
    stats_.queue_seconds = waited_seconds_ + job.start_time() - launch_time_;
    stats_.compute_seconds = Now() - job.start_time();
  }
  absl::StatusOr<Results> results = Collect(bound, job.execution());
  if (results.ok()) {
    if (profile_ != nullptr)
      profile_->Finish(*bound.job().plan, device_queue_->device, bound.request().program);
    return Verify(bound, *std::move(results));
  }
  absl::Status failure = std::move(results).status();
  if (absl::IsDataLoss(failure)) {
    HP_RETURN_IF_ERROR(bound.FindLostTensor());
    // No resident tensor is lost, only this call's own result, which a retry can compute again.
    failure = absl::UnavailableError(failure.message());
  }
  return AbandonForCpu(failure) ? FallBack(bound, failure) : failure;
}

absl::StatusOr<Call::Results> Call::Collect(BoundRequest& bound, const JobProgress& execution) {
  HP_RETURN_IF_ERROR(execution.status());
  Results results;
  results.kept.resize(bound.job().deliveries.size());
  for (int i = 0; i < std::ssize(results.kept); ++i) {
    if (bound.keeps(i)) results.kept[i] = execution.result(i);
  }
  for (const int index : bound.returned()) {
    if (!results.kept[index]) continue;
    HP_ASSIGN_OR_RETURN(results.returned.emplace_back(),
                        bound.Download(results.kept[index], engine_.budget_));
  }
  // OnHost() downloads them here, on the device's worker, since Commit() must not block.
  for (const BoundRequest::Store& store : bound.stores()) {
    if (!bound.NeedsOnHost(store)) continue;
    for (const int index : BoundRequest::OutputsOf(store)) {
      HP_RETURN_IF_ERROR(results.kept[index].storage()->OnHost().status());
    }
    for (const BoundRequest::Operand* operand : {store.input, store.prefix}) {
      if (operand != nullptr) HP_RETURN_IF_ERROR(operand->handle.storage()->OnHost().status());
    }
  }
  return results;
}

bool Call::AbandonForCpu(const absl::Status& failure) {
  if (insists_on_device_ || device_queue_ == &engine_.dispatcher_.cpu()) return false;
  // Retry if the GPU is out of memory, is lost, or one of its libraries failed (INTERNAL). The CPU
  // would only repeat any other error.
  if (!absl::IsResourceExhausted(failure) && !absl::IsUnavailable(failure) &&
      !absl::IsInternal(failure)) {
    return false;
  }
  const MutexLock lock(mutex_);
  if (phase_ == Phase::kStreaming || !status_.ok()) return false;
  Enter(Phase::kAdmitted);
  job_ = nullptr;
  return true;
}

absl::Status Call::FallBack(BoundRequest& bound, const absl::Status& failure) {
  if (const auto& notify = engine_.options_.on_fallback) {
    notify(caller_, device_queue_->device.description().name, failure);
  }
  Dispatcher::DeviceQueue& cpu = engine_.dispatcher_.cpu();
  const Device::Estimate estimate = cpu.device.EstimateJob(bound.job());
  HP_RETURN_IF_ERROR(bound.Reserve(engine_.budget_, bound.BytesNeeded(estimate, /*on_host=*/true)));
  return Launch(bound, {&cpu, estimate});
}

absl::Status Call::Verify(const BoundRequest& bound, Results results) {
  // So two calls that each read what the other overwrites do not wait for each other.
  reads_.Retain(bound.StoragesStored(/*with_replaced=*/false));
  std::vector<ContentCheck::Claim> claims = ContentClaims(bound, results.kept);
  {
    const MutexLock lock(mutex_);
    Enter(Phase::kVerifying);
    results_ = std::move(results);
  }
  if (claims.empty()) {
    Report(absl::OkStatus());
    return absl::OkStatus();
  }
  const auto check = std::make_shared<ContentCheck>(
      std::move(claims),
      [self = shared_from_this()](absl::Status status) { self->Report(std::move(status)); });
  WorkerPool& pool = engine_.dispatcher_.cpu().pool;
  HP_RETURN_IF_ERROR(Adopt(check, pool));
  return pool.Submit(check, {caller_.client, check->seconds(), caller_.deadline,
                             /*max_workers=*/1, /*admitted=*/true});
}

absl::Status Call::Adopt(std::shared_ptr<Task> task, WorkerPool& pool) {
  const MutexLock lock(mutex_);
  HP_RETURN_IF_ERROR(status_);
  task_.swap(task);  // so that the previous task is freed outside the lock
  task_pool_ = &pool;
  return absl::OkStatus();
}

void Call::ReportIfError(absl::Status status) {
  if (!status.ok()) Report(std::move(status));
}

void Call::Report(absl::Status status) {
  const std::shared_ptr<Observer> observer = std::move(observer_);
  HP_DCHECK(observer != nullptr);  // a call reports once for each Start() or Commit()
  if (!conflict_.ok() && (absl::IsInvalidArgument(status) || absl::IsNotFound(status))) {
    status =
        absl::Status(status.code(), absl::StrCat(status.message(),
                                                 "\nThis was a second run: another call replaced "
                                                 "or deleted a tensor that the first had read."));
  }
  mutex_.Lock();
  status_.Update(status);
  status = status_;
  const bool commits = phase_ == Phase::kCommitting || phase_ == Phase::kStored;
  if (status.ok() && !commits) {
    Enter(Phase::kComputed);
    mutex_.Unlock();
  } else {
    End();
  }
  if (commits) return observer->OnCommitted(status);
  observer->OnComputed(status);
}

void Call::End() {
  Enter(Phase::kEnded);
  {
    // Locals die in reverse order, so the tensors are freed before `bound` releases their charge.
    const auto bound = std::move(bound_);
    const auto rest = std::make_tuple(std::move(job_), std::move(task_), std::move(results_),
                                      std::move(writes_), std::move(draft_));
    mutex_.Unlock();
  }
  overwrites_.Release();
  reads_.Release();
  // Last, so that the next writer finds no longer version of this call's in its way.
  place_.reset();
  --engine_.active_calls_;
}

void Call::InputArrived(const std::string& name, int64_t elements) {
  MutexLock lock(mutex_);
  if (phase_ == Phase::kPlanning || phase_ == Phase::kEnded) return;
  BoundRequest::Operand& input = bound_->inputs().at(name);
  elements = std::max<int64_t>(input.arrived, elements);
  input.arrived = elements;
  const int64_t bytes = elements * SizeOf(input.type.dtype);
  if (engine_.durable_ != nullptr && bytes >= durable::kChunkBytes && phase_ < Phase::kCommitting &&
      bound_->StoresForGood(input)) {
    if (draft_ == nullptr) draft_ = engine_.durable_->NewDraft();
    draft_->WriteEarly(input.handle, bytes);
  }
  const int argument = input.argument;
  const std::shared_ptr<JobTask> job = job_;
  const std::shared_ptr<Task> task = task_;
  WorkerPool* const pool = task_pool_;
  lock.Unlock();
  if (job != nullptr && argument >= 0) job->execution().InputArrived(argument, elements);
  if (task != nullptr && task != job) pool->Wake(*task);
}

std::optional<Piece> Call::TakePiece() {
  MutexLock lock(mutex_);
  const std::shared_ptr<JobTask> job = job_;
  if (job == nullptr) return std::nullopt;
  lock.Unlock();
  std::optional<Piece> piece = job->execution().TakePiece();
  lock.Lock();
  // If the job was abandoned meanwhile, drop its piece: the retry starts from the first one again.
  if (!piece || job_ != job) return std::nullopt;
  if (phase_ == Phase::kRunning) Enter(Phase::kStreaming);
  piece->elements = bound_->KeepingCharged(std::move(piece->elements));
  return piece;
}

absl::StatusOr<std::vector<Tensor>> Call::TakeOutputs() {
  const MutexLock lock(mutex_);
  HP_RETURN_IF_ERROR(status_);
  for (Tensor& output : results_.returned) output = bound_->KeepingCharged(std::move(output));
  return std::move(results_.returned);
}

void Call::Cancel(const absl::Status& reason) {
  mutex_.Lock();
  if (phase_ == Phase::kStored || phase_ == Phase::kEnded) return mutex_.Unlock();
  status_.Update(reason);
  if (phase_ == Phase::kComputed) return End();
  const std::shared_ptr<Task> task = task_;
  WorkerPool* const pool = task_pool_;
  mutex_.Unlock();
  if (task == nullptr) return;
  task->Cancel(reason);
  pool->Expedite(*task);
}

Call::Stats Call::stats() const {
  const MutexLock lock(mutex_);
  return stats_;
}

}  // namespace halfpipe
