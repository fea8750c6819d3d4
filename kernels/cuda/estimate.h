// What a job would cost on a GPU.
#pragma once

#include "kernels/cuda/driver/gpu.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cuda {

// Compiles and uploads of resident tensors are paid for once, so their time is amortized over this
// job and those that were placed elsewhere: for a compile, the jobs of the same plan, and for an
// upload, the jobs that needed the tensor since this GPU last had a copy.
Device::Estimate EstimateOnGpu(const Gpu& gpu, const Device& device, const Job& job);
// Counts a job that was placed elsewhere, for that amortization.
void NotePassedOver(Gpu& gpu, const Device& device, const Job& job);

}  // namespace halfpipe::cuda
