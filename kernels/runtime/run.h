// Runs a job without a scheduler, for self-checks, tests and benchmarks.
#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "halfpipe/tensor.h"
#include "kernels/runtime/device.h"

namespace halfpipe {

// Returns the outputs on the host, with streamed ones put together. No argument may be arriving.
// Works on this thread and `workers` - 1 new ones, at most as many as the device can use.
absl::StatusOr<std::vector<Tensor>> RunToEnd(Device& device, const Job& job, int workers = 1);

}  // namespace halfpipe
