// A plan as kernels, with the sums that estimates need. It is the same for every GPU.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "kernels/compiler/plan/plan.h"
#include "kernels/cuda/codegen/kernel_source.h"

namespace halfpipe::cuda {

struct LoweredStep {
  // The step's tape with two more accesses: a kProduct loads the accumulators through the first,
  // and a kTopK stores its scores through the second.
  TapeKernel kernel;
  // The access of a store that takes the product as it is, if the tape does nothing else.
  int plain_store = -1;
  // The tape only ranks the product, so the accumulators are the scores.
  bool ranks_product = false;
  // Copies values from access 0 to 2 and positions from 1 to 3, for a step with a kTopK.
  std::optional<TapeKernel> write_top;
};

struct LoweredStage {
  std::vector<LoweredStep> steps;
  bool gathers = false;
  // Computed buffers that the stage is the first to write, and that it is the last to use.
  std::vector<BufferId> born;
  std::vector<BufferId> dying;
  // Bindings and literals that it reads.
  std::vector<BufferId> given;
  // In elements of a map.
  double work = 0;
};

struct LoweredPlan {
  std::vector<LoweredStage> stages;
  // Each once. Kernels that only stage a product's operands are compiled when they are needed.
  std::vector<std::string> sources;
  double half_flops = 0;  // on tensor cores
  double other_flops = 0;
  double memory_bytes = 0;
  // How often a GPU has been asked what the plan would cost.
  mutable std::atomic<int64_t> estimates = 0;
};

// Made once for each plan.
std::shared_ptr<const LoweredPlan> Lower(const Plan& plan);
// The same, or null if the meter fails.
std::shared_ptr<const LoweredPlan> Lower(const Plan& plan, CompileMeter& meter);

}  // namespace halfpipe::cuda
