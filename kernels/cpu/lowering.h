// A plan with its kernels chosen and its bands sized.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/weight_layouts.h"
#include "kernels/runtime/device.h"
#include "kernels/runtime/slot_layout.h"
#include "kernels/runtime/weight_read.h"

namespace halfpipe::cpu {

struct LoweredStage {
  struct Pass {
    const Step* step = nullptr;
    const Kernel* kernel = nullptr;
    int pass = 0;           // counted within the kernel
    int64_t step_rows = 1;  // rows of the step in one row of the stage
    float seconds = 0;      // of the whole step, on one core
    int weight = -1;  // if the pass starts to multiply by one: an index into LoweredPlan::weights
  };

  std::vector<Pass> passes;
  Banding banding;
  // The layout of a slot's memory, in bytes: the band's cells, and then the kernels' workspace.
  SlotLayout slot;
  int64_t workspace_offset = 0;
  // If the stage is one band: the buffers that live in its cells, with their offsets in the slot.
  std::vector<std::pair<BufferId, int64_t>> cell_buffers;
};

struct LoweredStep {
  // What the kernel is for. Steps that agree in both share one.
  const Step* step = nullptr;
  int64_t most_share_rows = 1;
  std::shared_ptr<const Kernel> kernel;
  Kernel::Needs needs;
  std::optional<WeightRead> weight;
};

struct LoweredWeight {
  WeightRead read;
  int passes = 1;      // of the multiplication
  double seconds = 0;  // of its step, on one core
};

struct LoweredPlan {
  std::vector<LoweredStep> steps;  // in running order
  std::vector<LoweredStage> stages;
  std::vector<LoweredWeight> weights;  // in running order
  std::vector<BindingWish> wishes;
  double seconds = 0;
  double one_thread_seconds = 0;
};

// `base` is the lowering of Plan::base, or null. `plan` must outlive the result. It fails only if
// the meter does.
absl::StatusOr<LoweredPlan> Lower(const Plan& plan, const LoweredPlan* base, int threads,
                                  const Tuning& tuning, CompileMeter& meter);

}  // namespace halfpipe::cpu
