// The machine's GPUs as Devices.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/runtime/device.h"

namespace halfpipe {

struct CudaDevices {
  std::vector<std::unique_ptr<Device>> devices;
  // Why each GPU was left out, or why there is none.
  std::vector<std::string> problems;
};

// Loads the CUDA libraries if there is a GPU, and keeps each GPU whose self-check agrees with
// `cpu`, which must be idle.
CudaDevices FindCudaDevices(Device& cpu);

}  // namespace halfpipe
