// The CPU as a Device.
#pragma once

#include <memory>

#include "kernels/cpu/common/tuning.h"
#include "kernels/runtime/device.h"

namespace halfpipe {

// For `threads` workers. Results do not depend on their number.
std::unique_ptr<Device> MakeCpuDevice(int threads, cpu::Tuning tuning = {});

}  // namespace halfpipe
