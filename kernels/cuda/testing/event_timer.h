// Times a GPU's work with CUDA events, from outside the device.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "kernels/cuda/driver/driver.h"

namespace halfpipe::cuda {

// `driver`, with an event before the first kernel, graph or product and another after the last. A
// process has one such table, and one thread uses it. `before_start` is called ahead of the first
// kernel, and of the first after each wait. It may queue work through `driver` itself, which is not
// timed in the first case.
Driver WithEventTimer(const Driver& driver, std::function<void(CUstream)> before_start = nullptr);

// The time between those two events, for the work since the last call, which must have ended. Call
// it after each job, and before the device is closed.
absl::StatusOr<double> TakeTimedSeconds();

}  // namespace halfpipe::cuda
