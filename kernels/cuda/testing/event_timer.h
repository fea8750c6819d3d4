// Times a GPU's work with CUDA events, from outside the device.
#pragma once

#include "absl/status/statusor.h"
#include "kernels/cuda/driver/driver.h"

namespace halfpipe::cuda {

// `driver`, with an event before a stream's first kernel or product and another before its next
// wait. A process has one such table, and one thread uses it.
Driver WithEventTimer(const Driver& driver);

// The time between all those pairs of events since the last call.
absl::StatusOr<double> TakeTimedSeconds();

}  // namespace halfpipe::cuda
