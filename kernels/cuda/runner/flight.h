// Queues one flight of a job: the uploads that it needs, its steps, and its downloads.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "absl/status/status.h"
#include "kernels/base/mutex.h"
#include "kernels/cuda/runner/job_memory.h"
#include "kernels/cuda/steps/matmul/joint_product.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cuda {

// What the flights of a job share, once its kernels and resident tensors are on the GPU.
struct ReadyJob {
  // An input that is uploaded for this job alone. Its elements are copied in order, as bands need
  // them.
  struct Upload {
    Tensor host;
    Mutex mutex;
    int64_t done_bytes ABSL_GUARDED_BY(mutex) = 0;
  };
  // What belongs to the one band that is in a slot.
  struct Slot {
    kernel::Fault fault = {};
    // Streamed elements that a flight has downloaded, until Runner::Fetch() takes them.
    absl::flat_hash_map<BufferId, Tensor> downloads;
    std::vector<View> views;  // only kept for its capacity
  };

  ReadyJob(const std::shared_ptr<Gpu>& gpu, const Job& job, const LoweredPlan& lowered,
           JobLayout layout)
      : gpu(*gpu),
        job(job),
        lowered(lowered),
        memory(gpu, job, std::move(layout)),
        slots(gpu->tuning().streams) {}

  const StageLayout& LayoutOf(int stage) const { return memory.layout().stages[stage]; }
  bool HasSeveralBands(int stage) const {
    return LayoutOf(stage).banding.rows < job.plan->stages[stage].rows;
  }

  Gpu& gpu;
  const Job& job;
  const LoweredPlan& lowered;
  JobMemory memory;
  absl::node_hash_map<BufferId, Upload> uploads;
  std::vector<Slot> slots;
};

class Flight {
 public:
  // `first` is a band of a stage that begins a flight.
  Flight(ReadyJob& job, const Band& first);

  const ReadyJob& job() const { return job_; }
  // Of the first product that it could share with other jobs.
  std::optional<Sharing> FirstSharing() const;

  // Queues all of it.
  absl::Status Enqueue(Stream& stream);
  // Once the stream has been waited for: the error if a gather's index was out of range.
  absl::Status IndexStatus() const;

  // The same as Enqueue() in parts, for a flight with company. Begin() comes first. Each Advance()
  // then queues the steps up to the next product that could be shared, and gives its Sharing, or
  // else queues all that is left. The caller must queue that product before it advances again.
  absl::Status Begin(Stream& stream);
  absl::StatusOr<std::optional<Sharing>> Advance();
  // Valid until the next Advance().
  const WeightProduct& product() const { return *product_; }

 private:
  using Steps = std::span<const std::reference_wrapper<const Step>>;
  struct SharedBox {
    Sharing::Weight weight;
    WeightRead::Side side;
    Box box;
  };

  Band BandOf(int stage) const;
  std::optional<SharedBox> SharedBoxOf(const Step& step, const Band& band) const;
  // How many products with weights the stages before `stage` have.
  int WeightsBefore(int stage) const;

  absl::Status EnqueueUploads(const Band& band);
  absl::Status EnqueueKernel(const StepKernel& kernel, Steps steps);
  // Queues the stage's downloads, and enters the next stage or ends the flight.
  absl::Status EndStage();
  // Valid until the next call. A box of no axes stands for the whole index space.
  std::span<const View> ViewsOf(Steps steps, const Box& box);

  ReadyJob& job_;
  const Plan& plan_;
  ReadyJob::Slot& slot_;
  const Band first_;
  const int last_stage_;
  std::optional<LaunchContext> launch_;  // from Begin() on

  int stage_;  // that is being queued
  // For Advance(): the stage's next step, and the number of the plan's next product with a weight.
  size_t step_ = 0;
  int weight_ = 0;
  std::optional<WeightProduct> product_;
};

}  // namespace halfpipe::cuda
