#include "server/engine/engine.h"

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <span>
#include <thread>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/compiler/plan/describe.h"
#include "kernels/tensor/memory.h"
#include "server/durable/durable_store.h"
#include "server/durable/load_directory.h"
#include "server/engine/bound_request.h"
#include "server/engine/resident_bindings.h"
#include "server/memory/byte_size.h"
#include "server/memory/host_limits.h"
#include "server/store/live_types.h"

namespace halfpipe {
namespace {

int64_t PlanCacheBytes(int64_t memory_limit) { return std::min(memory_limit / 16, 64 * kMiB); }

// Also charges the plan cache for what calls will keep beside a plan.
PlanCache::Lowering EngineLowering(std::span<const std::unique_ptr<Device>> devices) {
  return [lower = LoweringFor(devices)](const Plan& plan, CompileMeter& meter) {
    meter.Hold(ResidentBindingsBytes(plan));
    return lower(plan, meter);
  };
}

// Sizes the pools for compiling and RunAside(). Such work cannot be preempted, so even one core
// gets two threads, and short work can overtake long work.
int HelperThreads(const Device& cpu) {
  return std::clamp(cpu.description().parallelism / 4, 2, 16);
}

}  // namespace

Engine::Engine(std::vector<std::unique_ptr<Device>> devices, Options options)
    : devices_(std::move(devices)),
      options_(std::move(options)),
      budget_(options_.memory_limit),
      store_(budget_, options_.read_only_prefixes),
      plans_(PlanCacheBytes(options_.memory_limit), EngineLowering(devices_)),
      dispatcher_(devices_, options_.dispatch),
      aside_("hp-aside", 2 * HelperThreads(*devices_.front()), options_.dispatch.max_queue),
      compiles_(HelperThreads(*devices_.front()), options_.dispatch.max_queue) {}

Engine::~Engine() = default;

absl::StatusOr<LoadReport> Engine::Persist(durable::DataDirectory& directory,
                                           std::function<void(const absl::Status&)> on_error) {
  HP_ASSIGN_OR_RETURN(LoadReport report, durable::LoadDirectory(directory, budget_, store_));
  HP_RETURN_IF_ERROR(directory.BeginWriting());
  durable_ =
      std::make_unique<durable::DurableStore>(directory, budget_, store_, std::move(on_error));
  return report;
}

void Engine::StopPersisting() { durable_ = nullptr; }

void Engine::Erase(std::vector<std::string> names, std::string prefix,
                   std::function<void(absl::StatusOr<int>)> done) {
  if (durable_ == nullptr) return done(store_.Erase({names.begin(), names.end()}, prefix));
  durable_->Erase(std::move(names), std::move(prefix), std::move(done));
}

Device::Memory Engine::MemoryOf(const Device& device) const {
  if (&device != devices_.front().get()) return device.memory();
  return {budget_.limit_bytes(), budget_.used_bytes()};
}

void Engine::RunAside(const Caller& caller, int64_t bytes, bool admitted,
                      SerialTask::Finished work) {
  constexpr double kBytesPerSecond = 1e9;
  const Ticket ticket{caller.client, static_cast<double>(bytes) / kBytesPerSecond, caller.deadline,
                      /*max_workers=*/1, admitted};
  const auto task = std::make_shared<SerialTask>(std::move(work));
  if (absl::Status status = aside_.Submit(task, ticket); !status.ok()) {
    task->Cancel(std::move(status));
    task->OnFinished();
  }
}

absl::Status Engine::ChargeCompile(int64_t bytes, Reservation& charge) {
  if (bytes <= charge.bytes()) return absl::OkStatus();
  // Large compiles leave this much of the budget to small ones.
  const int64_t small_bytes = std::min(budget_.limit_bytes() / 32, 8 * kMiB);
  // Reserve the total afresh rather than the increase, so that a refusal names the whole amount.
  charge = {};
  const int64_t overdraft = bytes > small_bytes ? -small_bytes : 0;
  HP_ASSIGN_OR_RETURN(charge, budget_.Reserve(bytes, "compiling the program", overdraft));
  return absl::OkStatus();
}

absl::StatusOr<Engine::Planned> Engine::PlanFor(const Request& request,
                                                const std::function<absl::Status()>& wanted,
                                                const std::optional<Snapshot>& moment) {
  const auto take_snapshot = [&] { return moment ? *moment : store_.snapshot(); };
  HP_ASSIGN_OR_RETURN(const InputTypes types, TypesOfInputs(request, take_snapshot()));
  const LiveTypes live(store_);
  Reservation charge;
  const auto guard = [&](int64_t bytes) {
    HP_RETURN_IF_ERROR(ChargeCompile(bytes + live.bytes(), charge));
    return wanted();
  };
  Storing storing = StoringOf(request);
  const auto compile = [&](const InputTypes& inputs, const ResidentTypes& residents) {
    while (true) {
      auto plan = plans_.GetOrCompile(request.program, inputs, residents, guard, storing);
      if (!plan.ok() || !DropPatchesOfCopies(request, **plan, storing)) return plan;
    }
  };
  auto plan = compile(types, live);
  const bool may_depend_on_types =
      plan.ok() || absl::IsInvalidArgument(plan.status()) || absl::IsNotFound(plan.status());
  if (!may_depend_on_types) return plan.status();
  Snapshot snapshot = take_snapshot();
  HP_ASSIGN_OR_RETURN(const InputTypes current, TypesOfInputs(request, snapshot));
  if (current != types || !live.AgreeWith(snapshot)) {
    // A tensor changed meanwhile. Mostly it has only grown, and the plan is just resized.
    plan = compile(current, snapshot);
  }
  if (!plan.ok() && request.named)
    return request.named->WithMissingTensors(plan.status(), snapshot);
  HP_RETURN_IF_ERROR(plan.status());
  return Planned{*std::move(plan), std::move(snapshot)};
}

void Engine::PlanAhead(const Caller& caller, const BoundRequest& bound) {
  // A smaller plan is resized in about the time that it takes to wake a thread.
  constexpr int kLeastKernels = 64;
  const auto appends = [](const BoundRequest::Store& store) {
    return store.replaces_prefix() && store.patch < 0;
  };
  // Beside other calls no core is idle, so a right guess would gain nothing.
  if (active_calls_ > 1 || std::ranges::none_of(bound.stores(), appends) ||
      bound.job().plan->kernel_count() < kLeastKernels) {
    return;
  }
  RunAside(caller, /*bytes=*/0, /*admitted=*/false,
           [this, plan = bound.job().plan](const absl::Status& go) {
             if (go.ok()) plans_.ResizeAhead(*plan);
           });
}

void Engine::Explain(const Caller& caller, Request request, std::function<absl::Status()> wanted,
                     std::function<void(absl::StatusOr<Explanation>)> done) {
  absl::StatusOr<ChargedRequest> charged = Charge(std::move(request), store_, budget_);
  if (!charged.ok()) return done(charged.status());
  auto attempt = [this, waiting = std::make_shared<ChargedRequest>(*std::move(charged)),
                  wanted = std::move(wanted), done](const CompileQueue::Checkpoint& checkpoint) {
    const auto go_on = [&] {
      HP_RETURN_IF_ERROR(wanted());
      return checkpoint();
    };
    HP_ASSIGN_OR_RETURN(Explanation explanation, ExplainNow(waiting->request, go_on));
    done(std::move(explanation));
    return absl::OkStatus();
  };
  compiles_.Submit({caller, std::move(attempt), std::move(done)});
}

void Engine::Describe(const Caller& caller, std::shared_ptr<const NamedProgram> program,
                      std::function<absl::Status()> wanted,
                      std::function<void(absl::StatusOr<NamedProgram::SharedDescription>)> done) {
  NamedProgram::SharedDescription cached = program->CachedDescription(store_.snapshot());
  if (cached != nullptr) return done(std::move(cached));
  auto attempt = [this, program = std::move(program), wanted = std::move(wanted),
                  done](const CompileQueue::Checkpoint& checkpoint) {
    Reservation charge;
    const auto guard = [&](int64_t bytes) {
      HP_RETURN_IF_ERROR(ChargeCompile(bytes, charge));
      HP_RETURN_IF_ERROR(wanted());
      return checkpoint();
    };
    HP_ASSIGN_OR_RETURN(auto description, program->Describe(store_, guard));
    done(std::move(description));
    return absl::OkStatus();
  };
  compiles_.Submit({caller, std::move(attempt), std::move(done)});
}

absl::StatusOr<Explanation> Engine::ExplainNow(const Request& request,
                                               const std::function<absl::Status()>& wanted) {
  HP_RETURN_IF_ERROR(wanted());
  HP_ASSIGN_OR_RETURN(Planned planned, PlanFor(request, wanted));
  auto& [plan, snapshot] = planned;
  HP_ASSIGN_OR_RETURN(const auto bound, BoundRequest::Bind({{}, request}, plan, *snapshot));
  snapshot.reset();
  const Device::Estimate estimate = devices_.front()->EstimateJob(bound->job());
  std::vector<std::string> kernels = DescribeKernels(*plan, devices_.front()->Algorithms(*plan));
  return Explanation{std::move(plan), std::move(kernels),
                     bound->BytesNeeded(estimate, /*on_host=*/true)};
}

void Engine::Tidy() {
  // Cached free memory is returned under load too, or it would stay at the largest burst's size.
  constexpr double kSecondsBetweenReturns = 10;
  constexpr double kSecondsOfCompacting = 0.02;
  store_.Expire();
  const double end = Now() + kSecondsOfCompacting;
  while (Now() < end && store_.Compact()) continue;
  for (const std::unique_ptr<Device>& device : devices_) {
    const absl::Status health = device->health();
    if (!health.ok() && reported_lost_.insert(device.get()).second && options_.on_device_lost) {
      options_.on_device_lost(health);
    }
  }
  const bool is_due = Now() - last_return_time_ >= kSecondsBetweenReturns;
  if (is_due) last_return_time_ = Now();
  ExpireIdleMemory(kSecondsBetweenReturns);
  // malloc holds on to the memory of freed messages in its per-thread arenas.
  if (is_due || ResidentSetBytes() > budget_.limit_bytes()) malloc_trim(0);
}

void Engine::WaitUntilIdle() {
  const auto is_idle = [](const Dispatcher::DeviceQueue& device_queue) {
    return device_queue.pool.empty();
  };
  // The pools are not checked atomically, so work that moves between two could be missed. Only an
  // active call moves, which is why `active_calls_` is checked first.
  while (active_calls_ > 0 || !std::ranges::all_of(dispatcher_.device_queues(), is_idle) ||
         !aside_.empty() || !compiles_.empty()) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace halfpipe
