// What a job would cost on a GPU.
#pragma once

#include "kernels/cuda/driver/gpu.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cuda {

// Compiling, and uploading resident tensors, are paid once. Each is spread over the estimates that
// have lacked it, or a call that is repeated for ever would never move to the GPU: a compile over
// its plan's, and an upload over that tensor's on this GPU since it last had a copy here.
Device::Estimate EstimateOnGpu(Gpu& gpu, const Device& device, const Job& job);

}  // namespace halfpipe::cuda
