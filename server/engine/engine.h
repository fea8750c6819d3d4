// All that calls share: the devices, the memory budget, the resident tensors and the plans. It
// knows no transport: a protocol adapter creates a Call for each request.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/compiler/planner/plan_cache.h"
#include "kernels/runtime/device.h"
#include "server/engine/request.h"
#include "server/memory/memory_budget.h"
#include "server/programs/named_program.h"
#include "server/schedule/compile_queue.h"
#include "server/schedule/dispatcher.h"
#include "server/schedule/tasks.h"
#include "server/schedule/worker_pool.h"
#include "server/store/load.h"
#include "server/store/locks/storage_locks.h"
#include "server/store/locks/write_queue.h"
#include "server/store/tensor_store.h"

namespace halfpipe {

class BoundRequest;
namespace durable {
class DataDirectory;
class DurableStore;
}  // namespace durable

struct Explanation {
  std::shared_ptr<const Plan> plan;
  // One line for each kernel, with the algorithms that the CPU would use.
  std::vector<std::string> kernels;
  // For a run on the CPU. It counts whole inputs and outputs, but not resident tensors.
  int64_t peak_memory_bytes = 0;
};

// Thread-safe. Every call must have been committed or cancelled before it is destroyed.
class Engine {
 public:
  struct Options {
    int64_t memory_limit = 0;
    std::vector<std::string> read_only_prefixes;
    Dispatcher::Options dispatch;
    // A call that changes rows in place waits for their readers. It gives those that are waiting
    // for their clients this long in all, and then copies the table. If no copy fits, it gives them
    // the longer time, and then fails.
    double seconds_before_copying = 0.05;
    double seconds_before_refusing = 1;
    // Called when a job has failed on `device` and is retried on the CPU.
    std::function<void(const Caller&, const std::string& device, const absl::Status&)> on_fallback;
    // Called from Tidy(), once for each device that is lost, with the device's error.
    std::function<void(const absl::Status&)> on_device_lost;
  };

  // The CPU is the first of `devices`.
  Engine(std::vector<std::unique_ptr<Device>> devices, Options options);
  ~Engine();

  // Before any call: makes the directory's tensors resident, and from then on keeps there all that
  // is stored with no ttl. `directory` must outlive StopPersisting(). `on_error` hears of failures
  // that refuse no call.
  absl::StatusOr<LoadReport> Persist(durable::DataDirectory& directory,
                                     std::function<void(const absl::Status&)> on_error = nullptr);
  // After the last call. Destroying the engine does the same.
  void StopPersisting();

  MemoryBudget& budget() { return budget_; }
  TensorStore& store() { return store_; }
  StorageLocks& locks() { return locks_; }
  PlanCache& plans() { return plans_; }
  Dispatcher& dispatcher() { return dispatcher_; }
  // Calls that have started and not yet been committed or failed.
  int active_calls() const { return active_calls_; }
  // How often a call has run again because a tensor that it would replace had changed.
  int64_t reruns() const { return reruns_; }
  // A device's memory limit and use. For the CPU they are the budget's.
  Device::Memory MemoryOf(const Device& device) const;

  // Calls `work` once: with OK on a helper thread, where it blocks neither the network nor any job,
  // or on any thread with the reason to give up. `bytes` is how much text or message it will
  // process, which sets its expected time. If its call was `admitted`, a full queue takes it too.
  void RunAside(const Caller& caller, int64_t bytes, bool admitted, SerialTask::Finished work);
  // Calls `done` once, from any thread. It compiles for as long as `wanted` returns OK.
  void Explain(const Caller& caller, Request request, std::function<absl::Status()> wanted,
               std::function<void(absl::StatusOr<Explanation>)> done);
  // The same for a named program's description, which comes at once if it is cached.
  void Describe(const Caller& caller, std::shared_ptr<const NamedProgram> program,
                std::function<absl::Status()> wanted,
                std::function<void(absl::StatusOr<NamedProgram::SharedDescription>)> done);
  // As TensorStore::Erase(), but on the disk too. Calls `done` once, from any thread.
  void Erase(std::vector<std::string> names, std::string prefix,
             std::function<void(absl::StatusOr<int>)> done);

  // Housekeeping, for one thread to call periodically. Frees expired tensors, compacts the store,
  // reports lost devices and returns unused memory to the system.
  void Tidy();
  // Blocks until no thread is working for any call. Commit or cancel every call first.
  void WaitUntilIdle();

 private:
  friend class Call;
  struct Planned {
    std::shared_ptr<const Plan> plan;
    std::optional<Snapshot> snapshot;  // that the plan is right for
  };
  // Grows `charge` to the `bytes` that a compile needs.
  absl::Status ChargeCompile(int64_t bytes, Reservation& charge);
  // The cached plan, or one compiled within the budget for as long as `wanted` returns OK.
  // With `moment`, the plan is for that snapshot instead of the latest.
  absl::StatusOr<Planned> PlanFor(const Request& request,
                                  const std::function<absl::Status()>& wanted,
                                  const std::optional<Snapshot>& moment = std::nullopt);
  // For a call that has just stored. If it appended, as each token of a conversation does, makes
  // its next plan on a helper thread while the reply and the next request travel.
  void PlanAhead(const Caller& caller, const BoundRequest& bound);
  absl::StatusOr<Explanation> ExplainNow(const Request& request,
                                         const std::function<absl::Status()>& wanted);

  // The order matters for destruction. Tensors and plans may hold a device's resources, so the
  // devices go last. Worker threads use everything, so their pools go first.
  const std::vector<std::unique_ptr<Device>> devices_;
  const Options options_;
  MemoryBudget budget_;
  TensorStore store_;
  WriteQueue writers_;
  StorageLocks locks_;
  PlanCache plans_;
  std::atomic<int> active_calls_ = 0;
  std::atomic<int64_t> reruns_ = 0;
  std::set<const Device*> reported_lost_;
  double last_return_time_ = Now();
  Dispatcher dispatcher_;
  WorkerPool aside_;
  CompileQueue compiles_;
  // Null without a data directory. Its threads give work to the pools.
  std::unique_ptr<durable::DurableStore> durable_;
};

}  // namespace halfpipe
