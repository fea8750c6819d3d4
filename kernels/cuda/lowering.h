// A plan as kernels, with the totals that estimates need. It is the same for all GPUs that have the
// same fast paths.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "kernels/compiler/plan/plan.h"
#include "kernels/cuda/steps/step_kernel.h"

namespace halfpipe::cuda {

struct LoweredStage {
  std::vector<std::shared_ptr<const StepKernel>> kernels;  // by step
  // What to enqueue, in order: those kernels, but one for each run of sibling steps.
  std::vector<std::shared_ptr<const StepKernel>> queue;
  // Whether any step gathers, and so may find an index out of range.
  bool gathers = false;
  Work work;
};

struct LoweredPlan {
  std::vector<LoweredStage> stages;
  // The kernels' sources, each once.
  std::vector<std::string> sources;
  Work work;
  // How often a GPU has been passed over for a job of this plan; see Device::NotePassedOver().
  // Resized plans share the count of their base, as they do its sources.
  std::shared_ptr<std::atomic<int64_t>> times_passed_over;
};

// Made once for each plan and set of fast paths, and kept in its memo. The plan must outlive the
// result.
std::shared_ptr<const LoweredPlan> Lower(const Plan& plan, FastPaths fast_paths);
// The same, or null if the meter fails.
std::shared_ptr<const LoweredPlan> Lower(const Plan& plan, FastPaths fast_paths,
                                         CompileMeter& meter);

}  // namespace halfpipe::cuda
