// Checks a GPU's results against the CPU's at start-up.
#pragma once

#include <optional>

#include "absl/status/status.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cuda {

// Within a relative tolerance or, without one, equal down to the sign of zero.
bool Agrees(double got, double want, std::optional<double> tolerance);

// Runs one of each kind of kernel on both devices, and names the first result that differs.
absl::Status SelfCheck(Device& gpu, Device& cpu);

}  // namespace halfpipe::cuda
