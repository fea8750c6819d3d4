#include "server/engine/call.h"

#include <algorithm>
#include <functional>
#include <tuple>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "kernels/base/status_macros.h"
#include "kernels/tensor/content_name.h"
#include "server/engine/content_check.h"

namespace halfpipe {
namespace {

// The same elements, which now also keep the bound's memory charged.
Tensor KeepingCharged(Tensor tensor, std::shared_ptr<const BoundRequest> bound) {
  const auto both = std::make_shared<std::pair<std::shared_ptr<const BoundRequest>, Tensor>>(
      std::move(bound), std::move(tensor));
  return {both->second.type(), std::shared_ptr<std::byte>(both, both->second.mutable_data())};
}

Call::Effect EffectOf(const BoundRequest& bound) {
  if (bound.stores().empty()) return Call::Effect::kNone;
  return bound.is_update() ? Call::Effect::kUpdate : Call::Effect::kStore;
}

}  // namespace

void Call::Start(Request request, std::shared_ptr<Observer> observer) {
  ++engine_.active_calls_;
  observer_ = std::move(observer);
  insists_on_device_ = !request.device.empty();
  ReportIfError(Begin(std::move(request)));
}

absl::Status Call::Begin(Request request) {
  HP_ASSIGN_OR_RETURN(ChargedRequest charged,
                      Charge(std::move(request), engine_.store_, engine_.budget_));
  std::optional<Snapshot> snapshot = engine_.store_.snapshot();
  if (HasResidentInputs(charged.request, *snapshot)) {
    HP_ASSIGN_OR_RETURN(const InputTypes types, TypesOfInputs(charged.request, *snapshot));
    if (auto plan = engine_.plans_.Find(charged.request.program, types, *snapshot)) {
      return Admit(charged.request, std::move(plan), snapshot, std::move(charged.charge));
    }
  }
  const std::shared_ptr<Call> self = shared_from_this();
  engine_.compiles_.Submit(
      {.caller = caller_,
       .attempt = [self, waiting = std::make_shared<ChargedRequest>(std::move(charged))](
                      const auto& checkpoint) { return self->Compile(*waiting, checkpoint); },
       .on_error = std::bind_front(&Call::Report, self),
       .on_queued = std::bind_front(&Call::Adopt, self)});
  return absl::OkStatus();
}

absl::Status Call::Compile(ChargedRequest& waiting, const CompileQueue::Checkpoint& checkpoint) {
  std::optional<Snapshot> snapshot = engine_.store_.snapshot();
  const auto wanted = [&] {
    const std::lock_guard lock(mutex_);
    return status_.ok() ? checkpoint() : status_;
  };
  HP_ASSIGN_OR_RETURN(auto plan, engine_.PlanFor(waiting.request, *snapshot, wanted));
  // The cache may drop a new plan, or never keep it.
  HP_ASSIGN_OR_RETURN(Reservation more,
                      engine_.budget_.Reserve(plan->footprint_bytes(), "the program's plan"));
  waiting.charge.Join(std::move(more));
  return Admit(waiting.request, std::move(plan), snapshot, std::move(waiting.charge));
}

absl::Status Call::Admit(const Request& request, std::shared_ptr<const Plan> plan,
                         std::optional<Snapshot>& snapshot, Reservation charge) {
  HP_ASSIGN_OR_RETURN(auto bound, BoundRequest::Bind(request, plan, *snapshot, std::move(charge)));
  snapshot.reset();  // it pins every resident tensor

  std::vector<Output> outputs;
  double download_bytes = 0;  // if it runs on a GPU
  for (const int index : bound->returned()) {
    const Plan::Output& output = plan->outputs[index];
    outputs.push_back({index, output.name, output.type});
    if (request.delivery == Delivery::kKeep) {
      download_bytes += static_cast<double>(output.type.bytes());
    }
  }
  for (const BoundRequest::Store& store : bound->stores()) {
    if (bound->stores_for_good() && store.input == nullptr) {
      download_bytes += static_cast<double>(bound->TypeOf(store).bytes());
    }
  }
  HP_RETURN_IF_ERROR(observer_->OnPlanned(outputs, EffectOf(*bound)));

  Dispatcher& dispatcher = engine_.dispatcher_;
  HP_ASSIGN_OR_RETURN(const Dispatcher::Placement placement,
                      dispatcher.Place(bound->job(), download_bytes, request.device, caller_));
  const bool on_host = placement.device_queue == &dispatcher.cpu();
  HP_RETURN_IF_ERROR(
      bound->Reserve(engine_.budget_, bound->BytesNeeded(placement.estimate, on_host)));
  HP_ASSIGN_OR_RETURN(auto room, bound->Allocate());
  for (auto& [name, tensor] : room) tensor = KeepingCharged(std::move(tensor), bound);
  {
    const std::lock_guard lock(mutex_);
    bound_ = std::move(bound);
    stats_.kernel_count = plan->kernel_count();
  }
  observer_->OnAdmitted(std::exchange(room, {}));
  launch_time_ = Now();
  return Launch(placement, /*is_retry=*/false);
}

absl::Status Call::Launch(const Dispatcher::Placement& placement, bool is_retry) {
  device_queue_ = placement.device_queue;
  const auto task = std::make_shared<JobTask>(
      device_queue_->device, device_queue_->pool, placement.coalescer, bound_->job(),
      JobTask::Events{[observer = observer_] { observer->OnPieceReady(); },
                      [self = shared_from_this()](JobTask& finished) {
                        self->ReportIfError(self->AfterJob(finished));
                      }});
  HP_RETURN_IF_ERROR(Adopt(task, device_queue_->pool));
  {
    const std::lock_guard lock(mutex_);
    job_ = task;
    stats_.device = device_queue_->device.description().name;
  }
  // What arrived before `job_` was set has not been passed on.
  for (const auto& [name, input] : bound_->inputs()) {
    if (input.arrives_later && input.arrived > 0) InputArrived(name, input.arrived);
  }
  const Ticket ticket{.client = caller_.client,
                      .seconds = placement.estimate.seconds,
                      .deadline = caller_.deadline,
                      .admitted = is_retry};
  // A coalesced job may take on others' work.
  if (placement.coalescer != nullptr) return device_queue_->pool.Submit(task, ticket);
  return device_queue_->pool.RunOrSubmit(task, ticket, placement.estimate.one_thread_seconds);
}

absl::Status Call::AfterJob(JobTask& job) {
  {
    const std::lock_guard lock(mutex_);
    stats_.queue_seconds = job.start_time() - launch_time_;
    stats_.compute_seconds = Now() - job.start_time();
  }
  absl::Status status = Collect(job.execution());
  if (absl::IsDataLoss(status)) {
    HP_RETURN_IF_ERROR(bound_->FindLostTensor());
    status = absl::UnavailableError(status.message());  // only this call's own result is gone
  }
  if (status.ok()) return CheckContentNames();
  return AbandonForCpu(status) ? FallBack(status) : status;
}

absl::Status Call::Collect(JobProgress& execution) {
  HP_RETURN_IF_ERROR(execution.status());
  const std::vector<Delivery>& deliveries = bound_->job().deliveries;
  std::vector<TensorHandle> results(deliveries.size());
  for (int i = 0; i < std::ssize(results); ++i) {
    if (deliveries[i] == Delivery::kKeep) results[i] = execution.result(i);
  }
  std::vector<Tensor> outputs;
  for (const int index : bound_->returned()) {
    if (!results[index]) continue;
    HP_ASSIGN_OR_RETURN(outputs.emplace_back(), results[index].Host());
  }
  // Only a tensor with a ttl may live on a GPU alone.
  for (const BoundRequest::Store& store : bound_->stores()) {
    const TensorHandle& handle = store.input ? store.input->handle : results[store.output];
    if (bound_->stores_for_good()) HP_RETURN_IF_ERROR(handle.Host().status());
  }
  const std::lock_guard lock(mutex_);
  results_ = std::move(results);
  outputs_ = std::move(outputs);
  return absl::OkStatus();
}

bool Call::AbandonForCpu(const absl::Status& failure) {
  if (insists_on_device_ || device_queue_ == &engine_.dispatcher_.cpu()) return false;
  // INTERNAL is a GPU library's refusal. Any other error would be the same on the CPU.
  if (!absl::IsResourceExhausted(failure) && !absl::IsUnavailable(failure) &&
      !absl::IsInternal(failure)) {
    return false;
  }
  const std::lock_guard lock(mutex_);
  if (has_sent_ || !status_.ok()) return false;
  job_ = nullptr;
  return true;
}

absl::Status Call::FallBack(const absl::Status& failure) {
  if (const auto& notify = engine_.options_.on_fallback) {
    notify(caller_, device_queue_->device.description().name, failure);
  }
  Dispatcher::DeviceQueue& cpu = engine_.dispatcher_.cpu();
  const Device::Estimate estimate = cpu.device.EstimateJob(bound_->job());
  HP_RETURN_IF_ERROR(
      bound_->Reserve(engine_.budget_, bound_->BytesNeeded(estimate, /*on_host=*/true)));
  return Launch({&cpu, estimate}, /*is_retry=*/true);
}

absl::Status Call::CheckContentNames() {
  std::vector<ContentCheck::Claim> claims;
  for (const BoundRequest::Store& store : bound_->stores()) {
    if (!absl::StartsWith(store.name, kContentNamePrefix)) continue;
    if (store.input == nullptr) {
      claims.push_back({store.name, results_[store.output]});
    } else {
      claims.push_back({store.name, store.input->handle, &store.input->arrived});
    }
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
  const std::lock_guard lock(mutex_);
  HP_RETURN_IF_ERROR(status_);
  task_.swap(task);
  task_pool_ = &pool;
  return absl::OkStatus();
}

void Call::ReportIfError(absl::Status status) {
  if (!status.ok()) Report(std::move(status));
}

void Call::Report(absl::Status status) {
  std::unique_lock lock(mutex_);
  status_.Update(status);
  status = status_;
  computed_ = true;
  const std::shared_ptr<Observer> observer = std::move(observer_);
  if (status.ok()) {
    lock.unlock();
  } else {
    End(lock);
  }
  observer->OnComputed(status);
}

void Call::End(std::unique_lock<std::mutex>& lock) {
  ended_ = true;
  {
    // Freed outside the lock, and the elements before their charge.
    const auto bound = std::move(bound_);
    const auto rest = std::make_tuple(std::move(job_), std::move(task_), std::move(results_),
                                      std::move(outputs_));
    lock.unlock();
  }
  --engine_.active_calls_;
}

void Call::InputArrived(const std::string& name, int64_t elements) {
  std::unique_lock lock(mutex_);
  if (bound_ == nullptr) return;
  BoundRequest::Operand& input = bound_->inputs().at(name);
  elements = std::max<int64_t>(input.arrived, elements);
  input.arrived = elements;
  const int argument = input.argument;
  const std::shared_ptr<JobTask> job = job_;
  const std::shared_ptr<Task> task = task_;
  WorkerPool* const pool = task_pool_;
  lock.unlock();
  if (job != nullptr && argument >= 0) job->execution().InputArrived(argument, elements);
  if (task != nullptr && task != job) pool->Wake(*task);
}

std::optional<Piece> Call::TakePiece() {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<JobTask> job = job_;
  if (job == nullptr) return std::nullopt;
  lock.unlock();
  std::optional<Piece> piece = job->execution().TakePiece();
  lock.lock();
  // A job that was abandoned meanwhile has a successor, which announces its own pieces.
  if (!piece || job_ != job) return std::nullopt;
  has_sent_ = true;
  piece->elements = KeepingCharged(std::move(piece->elements), bound_);
  return piece;
}

absl::StatusOr<std::vector<Tensor>> Call::TakeOutputs() {
  const std::lock_guard lock(mutex_);
  HP_RETURN_IF_ERROR(status_);
  for (Tensor& output : outputs_) output = KeepingCharged(std::move(output), bound_);
  return std::move(outputs_);
}

absl::Status Call::Commit() {
  std::unique_lock lock(mutex_);
  if (ended_) return status_;
  if (!computed_) return absl::InternalError("a call was committed before it was computed");
  status_ = bound_->Commit(results_, engine_.store_);
  absl::Status status = status_;
  End(lock);
  return status;
}

void Call::Cancel(const absl::Status& reason) {
  std::unique_lock lock(mutex_);
  if (ended_) return;
  status_.Update(reason);
  if (computed_) return End(lock);
  const std::shared_ptr<Task> task = task_;
  WorkerPool* const pool = task_pool_;
  lock.unlock();
  if (task == nullptr) return;
  task->Cancel(reason);
  pool->Expedite(*task);
}

Call::Stats Call::stats() const {
  const std::lock_guard lock(mutex_);
  return stats_;
}

}  // namespace halfpipe
