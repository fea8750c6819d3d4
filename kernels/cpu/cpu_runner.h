// The memory of one job on the CPU.
#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cpu/lowering.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cpu {

absl::StatusOr<std::unique_ptr<Runner>> MakeRunner(const Job& job,
                                                   std::shared_ptr<const LoweredPlan> lowered,
                                                   int threads);

// The most memory that the job's runner and its unsent pieces hold at once.
int64_t PeakBytes(const Job& job, const LoweredPlan& lowered);

// Device::Join(), for runners that MakeRunner() made.
std::unique_ptr<JointPass> JoinPasses(std::span<const JobPass> passes, int threads);

// Fills in the members of `estimate` that are about cohorts.
void EstimateSharing(const Job& job, const LoweredPlan& lowered, Device::Estimate& estimate);

}  // namespace halfpipe::cpu
