// The memory of one job on the CPU.
#pragma once

#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "kernels/cpu/lowering.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cpu {

absl::StatusOr<std::unique_ptr<Runner>> MakeRunner(const Job& job,
                                                   std::shared_ptr<const LoweredPlan> lowered,
                                                   int threads);

// Device::Join(), for runners that MakeRunner() made.
std::unique_ptr<JointPass> JoinPasses(std::span<const JobPass> passes, int threads);

}  // namespace halfpipe::cpu
