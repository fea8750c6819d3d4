// A step of a plan, ready to be queued on any GPU that has the fast paths that it was made for.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/compiler/plan/plan.h"
#include "kernels/cuda/steps/launch.h"

namespace halfpipe::cuda {

// What a step asks of a GPU. It sizes bands, and ranks the GPU against other devices.
struct Work {
  // The number of elements of a simple map that would take as long.
  double map_elements = 0;
  double tensor_core_flops = 0;
  double other_flops = 0;
  double memory_bytes = 0;

  Work& operator+=(const Work& other) {
    map_elements += other.map_elements;
    tensor_core_flops += other.tensor_core_flops;
    other_flops += other.other_flops;
    memory_bytes += other.memory_bytes;
    return *this;
  }
};

class StepProduct;

// Queues all that a step does after its product, for sums that were computed elsewhere.
class SumsReceiver {
 public:
  virtual ~SumsReceiver() = default;

  // `sums` are f32, and have the first element of `chunk` at index 0. The chunks divide one axis of
  // the box, and come in order.
  virtual absl::Status Receive(const Box& chunk, const View& sums) = 0;
};

// One step may take several launches. Immutable; the plan must outlive it.
class StepKernel {
 public:
  virtual ~StepKernel() = default;

  // The kernels to compile before the job starts, beginning with the one that runs the step's tape.
  // Ones that are seldom needed may be left out, and are then compiled at their first launch.
  virtual std::vector<const std::string*> sources() const = 0;
  virtual Work work() const = 0;
  // Roughly the memory of this object, for the plan cache's budget.
  virtual int64_t footprint_bytes() const = 0;
  // Set for a product that stores its results.
  virtual const StepProduct* product() const { return nullptr; }
  // More than 1 for a kernel of sibling steps, whose `views` then follow each other.
  virtual int step_count() const { return 1; }

  // Queues the step over one box of whole rows, of this `shape`. `views` has one for each of the
  // step's accesses, with the box's first element at index 0.
  virtual absl::Status Enqueue(const LaunchContext& launch, const Shape& shape,
                               std::span<const View> views) const = 0;
  // In place of Enqueue(), for a step that has a product. The arguments outlive the result.
  virtual std::unique_ptr<SumsReceiver> MakeReceiver(const LaunchContext& /*launch*/,
                                                     const Shape& /*shape*/,
                                                     std::span<const View> /*views*/) const {
    return nullptr;
  }
};

// What every kernel is made from, besides the parameters of its kind of step.
struct StepContext {
  std::span<const Buffer> buffers;  // the plan's
  const LoopNest& nest;
  FastPaths fast_paths;  // those that the kernel may use

  DType TypeOf(int access) const { return buffers[nest.accesses[access].buffer].dtype; }
};

// One for each kind of step, in this folder.
std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const MapStep& map);
std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const ReduceStep& reduce);
std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const ProductStep& product);
std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const TopKStep& top_k);
std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const AttentionStep& attention);
std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const ScanStep& scan);
std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const SortStep& sort);
std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const ScatterStep& scatter);
std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const ConvStep& conv);
std::unique_ptr<StepKernel> MakeKernel(const StepContext& context, const PoolStep& pool);

}  // namespace halfpipe::cuda
