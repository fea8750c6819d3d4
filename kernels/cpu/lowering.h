// A plan with its kernels chosen and its bands sized.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/cpu/common/kernel.h"
#include "kernels/runtime/device.h"
#include "kernels/runtime/slot_layout.h"

namespace halfpipe::cpu {

struct LoweredStage {
  struct Pass {
    const Kernel* kernel = nullptr;
    int pass = 0;           // counted within the kernel
    int64_t step_rows = 1;  // rows of the step in one row of the stage
  };

  std::vector<std::unique_ptr<Kernel>> kernels;
  std::vector<Pass> passes;
  Banding banding;
  // The layout of a slot's memory, in bytes: the band's cells, and then the kernels' workspace.
  SlotLayout slot;
  int64_t workspace_offset = 0;
};

struct LoweredPlan {
  std::vector<LoweredStage> stages;
  double seconds = 0;
  double one_thread_seconds = 0;
};

// `plan` must outlive the result. It fails only if the meter does.
absl::StatusOr<LoweredPlan> Lower(const Plan& plan, int threads, const Tuning& tuning,
                                  CompileMeter& meter);

}  // namespace halfpipe::cpu
