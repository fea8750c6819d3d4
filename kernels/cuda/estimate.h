// What a job would cost on a GPU.
#pragma once

#include "kernels/cuda/gpu.h"
#include "kernels/device/device.h"

namespace halfpipe::cuda {

// Compiling, and uploading resident tensors, are paid once. Their share shrinks each time that the
// same plan is asked about, or a call that is repeated for ever would never move to the GPU.
Device::Estimate EstimateOnGpu(const Gpu& gpu, const Device& device, const Job& job);

}  // namespace halfpipe::cuda
