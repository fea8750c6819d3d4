// A plan with its kernels chosen and its bands sized.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "kernels/cpu/common/kernel.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cpu {

struct LoweredStage {
  struct Pass {
    const Kernel* kernel = nullptr;
    int pass = 0;           // the kernel's own number for it
    int64_t step_rows = 1;  // for each row of the stage
  };

  std::vector<std::unique_ptr<Kernel>> kernels;
  std::vector<Pass> passes;
  Banding banding;
  // A slot holds a band's cells and then its workspace.
  std::vector<int64_t> cell_offsets;
  int64_t workspace_offset = 0;
  int64_t slot_bytes = 0;
};

struct LoweredPlan {
  std::vector<LoweredStage> stages;
  double seconds = 0;
  double one_thread_seconds = 0;
};

// The result refers to `plan`. Only the meter can fail it.
absl::StatusOr<LoweredPlan> Lower(const Plan& plan, int threads, const Tuning& tuning,
                                  CompileMeter& meter);

}  // namespace halfpipe::cpu
