// What a job would cost on a GPU.
#pragma once

#include "kernels/cuda/driver/gpu.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cuda {

// Compiling, and uploading resident tensors, are paid once, so each is spread over this job and
// those that went elsewhere for lack of it: a compile over its plan's jobs, and an upload over
// those that wanted the tensor on this GPU since it last had a copy here.
Device::Estimate EstimateOnGpu(const Gpu& gpu, const Device& device, const Job& job);
// Counts such a job.
void NotePassedOver(Gpu& gpu, const Device& device, const Job& job);

}  // namespace halfpipe::cuda
