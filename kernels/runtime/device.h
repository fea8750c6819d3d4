// The seam between plans and the hardware that runs them. A device owns no thread: workers of the
// scheduler call into it, one tile at a time, through an Execution.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "halfpipe/tensor.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/compiler/planner/plan_cache.h"
#include "kernels/runtime/tensor_handle.h"

namespace halfpipe {

// From a GPU to the host, roughly.
inline constexpr double kDownloadBytesPerSecond = 10e9;

enum class Delivery : uint8_t {
  kStream,  // taken piece by piece while later rows compute, and never held whole if it can be
  kKeep,    // whole, wherever the device leaves it
};

// A plan with its tensors.
struct Job {
  struct Argument {
    TensorHandle handle;
    // It outlives the call, so a device may keep a copy.
    bool resident = false;
    // Its host memory is still being filled; see Execution::InputArrived().
    bool arriving = false;
  };

  std::shared_ptr<const Plan> plan;
  std::vector<Argument> arguments;   // one for each of Plan::bindings
  std::vector<Delivery> deliveries;  // one for each of Plan::outputs

  // Whether all of a computed buffer must be in memory at once, rather than a band of it.
  bool HoldsWhole(BufferId buffer) const;
  // Whether any output delivers the buffer in this way.
  bool Delivers(BufferId buffer, Delivery delivery) const;
};

// How a device cuts a stage. Up to `slots` bands are in flight, and each goes through `passes`
// rounds of tiles.
struct Banding {
  int64_t rows = 1;
  int slots = 1;
  int passes = 1;

  // The most bands whose streamed results are being computed or wait to be taken.
  int64_t unsent_bands() const { return 2 * int64_t{slots}; }
};

// Rows `begin` to `end` of a stage. No other band in flight has its slot.
struct Band {
  int stage = 0;
  int slot = 0;
  int64_t begin = 0;
  int64_t end = 0;
};

// One job on one device. Stages run one after another, and so do the passes of a band; all else may
// run at once. After an error or a cancel, the runner is only destroyed, once its running methods
// have returned. UNAVAILABLE means that the device is lost, and RESOURCE_EXHAUSTED that its memory
// ran out.
class Runner {
 public:
  enum class Readiness : uint8_t { kReady, kNotYet };

  virtual ~Runner() = default;

  // Runs alone, before the first stage, until it returns kReady. It waits only briefly for what is
  // being prepared elsewhere, such as a kernel or another job's upload, so that the worker can
  // serve other jobs meanwhile.
  virtual absl::StatusOr<Readiness> GetReady() { return Readiness::kReady; }
  // Runs alone, before the stage's bands. Acquires the stage's memory and frees what is dead.
  virtual absl::StatusOr<Banding> BeginStage(int stage) = 0;
  // Runs before the band's tiles, once the elements of arguments that it reads have arrived.
  virtual absl::Status BeginBand(const Band& band) = 0;
  // At least 1. Quick, and touches no memory of the band.
  virtual int64_t TileCount(const Band& band, int pass) const = 0;
  // A bounded piece of work, complete on return. `worker` is below the device's parallelism, and
  // no two calls into a GPU have the same one at once.
  virtual absl::Status RunTile(const Band& band, int pass, int64_t tile, int worker) = 0;
  // Finished elements of a computed output as a flat host tensor that is never written again.
  // Unless the job holds the buffer whole they are all of `band`'s, whose last pass just ended.
  virtual absl::StatusOr<Tensor> Fetch(const Band& band, BufferId buffer, int64_t first,
                                       int64_t count, int worker) = 0;
  // A computed, non-empty output with Delivery::kKeep, after the last stage.
  virtual absl::StatusOr<TensorHandle> Keep(const Plan::Output& output) = 0;
};

// Thread-safe.
class Device {
 public:
  struct Description {
    std::string name;  // "cpu" or "cuda:N"
    std::string model;
    // How many workers it can use: cores, or streams.
    int parallelism = 1;
  };
  // Of the device's own memory; zeros for the CPU, which has the host's.
  struct Memory {
    int64_t limit_bytes = 0;
    int64_t used_bytes = 0;
  };
  struct Estimate {
    // On an idle device, with transfers and compiling.
    double seconds = 0;
    // The most host memory that the job takes beyond its arguments: scratch, kept outputs, and
    // pieces that wait to be taken.
    int64_t host_bytes = 0;
    // On any one thread. Infinite if the job may have to wait for a GPU.
    double one_thread_seconds = std::numeric_limits<double>::infinity();
  };

  virtual ~Device() = default;

  virtual const Description& description() const = 0;
  virtual Memory memory() const { return {}; }
  // Not OK, for good, once the device is lost.
  virtual absl::Status health() const { return absl::OkStatus(); }

  // Derives from a new plan what running it takes, keeps that with the plan, and leaves `meter`
  // holding its memory. Only the meter can fail it. A plan that has not been through this is
  // lowered when it is first used, with no meter.
  virtual absl::Status Lower(const Plan& /*plan*/, CompileMeter& /*meter*/) const {
    return absl::OkStatus();
  }

  // Reads only the plan, the deliveries and where the arguments are. A null handle stands
  // for a host tensor. It changes nothing, so the same question gets the same answer.
  virtual Estimate EstimateJob(const Job& job) const = 0;
  // The job was estimated here, and then placed on another device. One-time costs, such as a
  // compile or the upload of a resident tensor, are spread over such jobs in later estimates.
  // Otherwise a call that is repeated for ever would never be worth moving here.
  virtual void NotePassedOver(const Job& /*job*/) {}
  // For `explain`: the algorithm that was chosen for each step, in the plan's order. It is empty
  // where there was no choice.
  virtual std::vector<std::string> Algorithms(const Plan& plan) const {
    return std::vector<std::string>(plan.kernel_count());
  }
  // May block, to compile or to move arguments. `job` outlives the runner.
  virtual absl::StatusOr<std::unique_ptr<Runner>> Prepare(const Job& job) = 0;
};

// For a cache whose plans may run on any of `devices`, which outlive it.
PlanCache::Lowering LoweringFor(std::span<const std::unique_ptr<Device>> devices);

}  // namespace halfpipe
