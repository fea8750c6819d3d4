// The interface between plans and the hardware that runs them. A device owns no thread: the
// scheduler's workers call into it, one tile at a time, through an Execution.
#pragma once

#include <cstdint>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "halfpipe/tensor.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/compiler/planner/plan_cache.h"
#include "kernels/runtime/joint_pass.h"
#include "kernels/runtime/tensor_handle.h"

namespace halfpipe {

// The rough bandwidth of a copy from a GPU to the host.
inline constexpr double kDownloadBytesPerSecond = 10e9;

enum class Delivery : uint8_t {
  kStream,  // taken piece by piece while later rows compute; held whole only if necessary
  kKeep,    // held whole, in the memory of whichever device computed it
};

class JobProfile;

// A plan with its tensors.
struct Job {
  struct Argument {
    TensorHandle handle;
    // It outlives the call, so a device may keep a copy.
    bool resident = false;
    // Its host memory is still being filled; see Execution::InputArrived().
    bool arriving = false;
    // The caller will want all of it in row-major order afterwards, which is then best in place.
    bool downloaded = false;
  };

  std::shared_ptr<const Plan> plan;
  std::vector<Argument> arguments;   // one for each of Plan::bindings
  std::vector<Delivery> deliveries;  // one for each of Plan::outputs
  // If set, the device measures each step and adds to this. Such a job must not be in a cohort.
  std::shared_ptr<JobProfile> profile;

  // Whether all of a computed buffer must be in memory at once, rather than a band of it.
  bool HoldsWhole(BufferId buffer) const;
  // Whether any output delivers the buffer in this way.
  bool Delivers(BufferId buffer, Delivery delivery) const;
};

// How a device cuts a stage into bands of `rows` rows. Up to `slots` bands are in flight, and each
// goes through `passes` passes. The tiles of one pass may run in parallel.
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
  // How many jobs run side by side, in its cohort. With many, a pass needs few tiles.
  int jobs = 1;
};

// One job on one device. Stages run one after another, and so do the passes of a band; all other
// calls may be concurrent. After an error or a cancel no more calls start, and the runner is
// destroyed once those in progress have returned. UNAVAILABLE means that the device is lost, and
// RESOURCE_EXHAUSTED that its memory ran out.
class Runner {
 public:
  enum class Readiness : uint8_t { kReady, kNotYet };

  virtual ~Runner() = default;

  // Called before the first stage, with no other call running, until it returns kReady. It waits
  // only briefly for what is being prepared elsewhere, such as a kernel or another job's upload, so
  // that the worker can serve other jobs meanwhile.
  virtual absl::StatusOr<Readiness> GetReady() { return Readiness::kReady; }
  // Called before the stage's bands, with no other call running. Frees the buffers that are no
  // longer live, and allocates the stage's memory.
  virtual absl::StatusOr<Banding> BeginStage(int stage) = 0;
  // Runs before the band's tiles, once the elements of arguments that it reads have arrived.
  virtual absl::Status BeginBand(const Band& band) = 0;
  // At least 1. Quick, and touches no memory of the band.
  virtual int64_t TileCount(const Band& band, int pass) const = 0;
  // Whether the pass takes only a few microseconds. One worker then runs all its tiles, and goes on
  // to the next pass with no hand-over.
  virtual bool IsBrief(const Band& /*band*/, int /*pass*/) const { return false; }
  // Set if Device::Join() could run the pass with those of other jobs. As quick as TileCount().
  virtual std::optional<Sharing> SharingOf(const Band& /*band*/, int /*pass*/) const {
    return std::nullopt;
  }
  // Does a bounded piece of work, which is complete on return. `worker` is less than the device's
  // parallelism, and concurrent calls into a GPU have different ones.
  virtual absl::Status RunTile(const Band& band, int pass, int64_t tile, int worker) = 0;
  // Returns finished elements of a computed output, as a flat host tensor that is never written
  // again. Unless the job holds the buffer whole, the range must be exactly the part of `band`,
  // whose last pass has just ended.
  virtual absl::StatusOr<Tensor> Fetch(const Band& band, BufferId buffer, int64_t first,
                                       int64_t count, int worker) = 0;
  // The computed, non-empty buffer of an output with Delivery::kKeep, after the last stage.
  virtual absl::StatusOr<TensorHandle> Keep(const Plan::Output& output) = 0;
};

// One job's part in a JointPass.
struct JobPass {
  Runner* runner = nullptr;
  Band band;
  int pass = 0;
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
  // The device's own memory. The CPU has only the host's, and reports zeros.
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
    // The time if a single thread ran every tile. Infinite if the job may have to wait for a GPU.
    double one_thread_seconds = std::numeric_limits<double>::infinity();
    // The most tiles that can run at once. Any more workers would only spin.
    int max_workers = std::numeric_limits<int>::max();
    // Set if the job would gain from running in a cohort: the largest resident weight that it could
    // share, the elements of all that it reads, and the most rows that it multiplies by any.
    const Storage* shared_weight = nullptr;
    double shared_elements = 0;
    int64_t shared_rows = 0;
  };

  virtual ~Device() = default;

  virtual const Description& description() const = 0;
  virtual Memory memory() const { return {}; }
  // An error once the device is lost, which is permanent.
  virtual absl::Status health() const { return absl::OkStatus(); }

  // Chooses the kernels for a new plan, keeps them in the plan's memo, and charges their memory to
  // `meter`. It fails only if the meter does. A plan that skips this call is lowered at its first
  // use, with no meter.
  virtual absl::Status Lower(const Plan& /*plan*/, CompileMeter& /*meter*/) const {
    return absl::OkStatus();
  }

  // Reads only the plan, the deliveries and where the arguments are. A null handle stands for a
  // host tensor. It has no side effects, so asking twice gives the same estimate.
  virtual Estimate EstimateJob(const Job& job) const = 0;
  // Notes that a job was estimated here, and then placed on another device. Later estimates
  // amortize one-time costs, such as a compile or the upload of a resident tensor, over such jobs.
  // Otherwise a call that repeats for ever would never be worth moving here.
  virtual void NotePassedOver(const Job& /*job*/) {}
  // For `explain`: the algorithm that was chosen for each step, in the plan's order. It is empty
  // where there was no choice.
  virtual std::vector<std::string> Algorithms(const Plan& plan) const {
    return std::vector<std::string>(plan.kernel_count());
  }
  // May block, to compile or to move arguments. `job` outlives the runner.
  virtual absl::StatusOr<std::unique_ptr<Runner>> Prepare(const Job& job) = 0;
  // For two or more passes of this device's runners whose Sharing has one weight. It is quick, and
  // leaves the work to the tiles. No other call for those bands runs until the result is destroyed.
  // Null if each should run alone after all.
  virtual std::unique_ptr<JointPass> Join(std::span<const JobPass> /*members*/) { return nullptr; }
};

// For a cache whose plans may run on any of `devices`, which outlive it.
PlanCache::Lowering LoweringFor(std::span<const std::unique_ptr<Device>> devices);

}  // namespace halfpipe
