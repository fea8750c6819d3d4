// All that calls share: the devices, the memory budget, the resident tensors and the plans. It
// knows no transport; an adapter for a protocol makes a Call of each request.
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
#include "server/schedule/compile_queue.h"
#include "server/schedule/dispatcher.h"
#include "server/schedule/tasks.h"
#include "server/schedule/worker_pool.h"
#include "server/store/tensor_store.h"

namespace halfpipe {

struct Explanation {
  std::shared_ptr<const Plan> plan;
  // One line for each kernel, with the algorithms that the CPU would use.
  std::vector<std::string> kernels;
  // On the CPU, with whole inputs and outputs and without resident tensors.
  int64_t peak_memory_bytes = 0;
};

// Thread-safe. Every call must have been committed or cancelled before it is destroyed.
class Engine {
 public:
  struct Options {
    int64_t memory_limit = 0;
    std::vector<std::string> read_only_prefixes;
    Dispatcher::Options dispatch;
    // A call failed on `device`, and starts again on the CPU.
    std::function<void(const Caller&, const std::string& device, const absl::Status&)> on_fallback;
    // From Tidy(), once for each device, with its health.
    std::function<void(const absl::Status&)> on_device_lost;
  };

  // The CPU is the first of `devices`.
  Engine(std::vector<std::unique_ptr<Device>> devices, Options options);

  MemoryBudget& budget() { return budget_; }
  TensorStore& store() { return store_; }
  PlanCache& plans() { return plans_; }
  Dispatcher& dispatcher() { return dispatcher_; }
  // Calls that have started and not yet been committed or failed.
  int active_calls() const { return active_calls_; }
  // The CPU's is the budget's.
  Device::Memory MemoryOf(const Device& device) const;

  // Calls `work` once, on a thread where it holds up neither the network nor any job: with OK, or
  // with why it should give up. It is about to go through `bytes` of text or messages. Work for a
  // call that was `admitted` finds room in a full queue too.
  void RunAside(const Caller& caller, int64_t bytes, bool admitted, SerialTask::Finished work);
  // Calls `done` once, from any thread. It compiles for as long as `wanted` returns OK.
  void Explain(const Caller& caller, Request request, std::function<absl::Status()> wanted,
               std::function<void(absl::StatusOr<Explanation>)> done);

  // For one thread to call every so often. Frees expired tensors, compacts the store, and returns
  // the memory that was kept for reuse every few seconds, or when the process is above its limit.
  void Tidy();
  // Once every call has been committed or cancelled: until no thread does anything more for one.
  void WaitUntilIdle();

 private:
  friend class Call;
  // Compiles, if it must, within the budget and for as long as `wanted` returns OK.
  absl::StatusOr<std::shared_ptr<const Plan>> PlanFor(const Request& request,
                                                      const Snapshot& snapshot,
                                                      const std::function<absl::Status()>& wanted);
  absl::StatusOr<Explanation> ExplainNow(const Request& request,
                                         const std::function<absl::Status()>& wanted);

  // Values and plans may hold what belongs to a device, and workers use everything.
  const std::vector<std::unique_ptr<Device>> devices_;
  const Options options_;
  MemoryBudget budget_;
  TensorStore store_;
  PlanCache plans_;
  std::atomic<int> active_calls_ = 0;
  std::set<const Device*> reported_lost_;
  double last_return_time_ = Now();
  Dispatcher dispatcher_;
  WorkerPool aside_;
  CompileQueue compiles_;
};

}  // namespace halfpipe
