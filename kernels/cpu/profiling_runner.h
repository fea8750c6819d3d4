// Measures a job on the CPU from outside its runner, which so does no work for profiles.
#pragma once

#include <functional>
#include <memory>

#include "kernels/cpu/lowering.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cpu {

// Where a band of the current stage finds a buffer.
using RegionFinder = std::function<Region(BufferId, const Band&)>;

// Times the tiles of `runner`, and follows each step with a pass that counts what it wrote. Both go
// to Job::profile. `job` and `lowered` must last as long as `runner` does.
std::unique_ptr<Runner> Profiled(std::unique_ptr<Runner> runner, RegionFinder region_of,
                                 const Job& job, const LoweredPlan& lowered);

}  // namespace halfpipe::cpu
