// One job on one GPU.
#pragma once

#include <memory>
#include <span>

#include "kernels/cuda/driver/gpu.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cuda {

// `device` is the key under which a Storage keeps its copy on `gpu`.
std::unique_ptr<Runner> MakeRunner(std::shared_ptr<Gpu> gpu, const Device& device, const Job& job);

// As Device::Join(), for runners on `gpu`.
std::unique_ptr<JointPass> JoinFlights(Gpu& gpu, std::span<const JobPass> members);

}  // namespace halfpipe::cuda
