// GPUs as Devices, through any driver.
#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cuda/cuda_devices.h"
#include "kernels/cuda/driver/compiler.h"
#include "kernels/cuda/driver/driver.h"
#include "kernels/cuda/driver/tuning.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cuda {

// Starts the driver and, only if it finds a GPU, loads NVRTC and cuBLASLt, which are large.
absl::StatusOr<Driver> LoadSystemDriver();

// The driver must be started. There is no self-check.
absl::StatusOr<std::unique_ptr<Device>> OpenGpuDevice(const Driver& driver, int ordinal,
                                                      std::shared_ptr<Compiler> compiler,
                                                      const Tuning& tuning = {});

// Each of the driver's GPUs that opens and passes its self-check against `cpu`. A fast path that
// fails its check is switched off on that GPU, with a warning.
CudaDevices OpenCheckedDevices(const Driver& driver, Device& cpu, const Tuning& tuning = {},
                               const KernelFolder& folder = KernelFolder());

}  // namespace halfpipe::cuda
