// Times a GPU's work with CUDA events, from outside the device.
#pragma once

#include <functional>

#include "absl/status/statusor.h"
#include "kernels/cuda/driver/driver.h"

namespace halfpipe::cuda {

// `driver`, with an event before a stream's first kernel or product and another before its next
// wait. A process has one such table, and one thread uses it. `before_start` may queue
// untimed work ahead of each first event, through `driver` itself.
Driver WithEventTimer(const Driver& driver, std::function<void(CUstream)> before_start = nullptr);

// The time between all those pairs of events since the last call.
absl::StatusOr<double> TakeTimedSeconds();

}  // namespace halfpipe::cuda
