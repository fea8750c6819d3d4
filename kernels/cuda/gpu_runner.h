// One job on one GPU.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cuda/gpu.h"
#include "kernels/device/device.h"

namespace halfpipe::cuda {

// `device` is the name under which values keep their copies on `gpu`.
absl::StatusOr<std::unique_ptr<Runner>> PrepareRunner(std::shared_ptr<Gpu> gpu,
                                                      const Device& device, const Job& job);

}  // namespace halfpipe::cuda
