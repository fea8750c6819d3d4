// Proves a GPU at start-up.
#pragma once

#include "absl/status/status.h"
#include "kernels/device/device.h"

namespace halfpipe::cuda {

// Runs one of each kind of kernel on both devices, and names the first result that differs.
absl::Status SelfCheck(Device& gpu, Device& cpu);

}  // namespace halfpipe::cuda
