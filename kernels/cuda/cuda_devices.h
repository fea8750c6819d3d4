// The machine's GPUs as Devices.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "kernels/cuda/driver/tuning.h"
#include "kernels/runtime/device.h"

namespace halfpipe {

struct CudaDevices {
  std::vector<std::unique_ptr<Device>> devices;
  // Why each GPU was left out, or why there is none.
  std::vector<std::string> problems;
  // What the GPUs that serve must do without: a kernel that failed its check, or the folder.
  std::vector<std::string> warnings;
};

// Loads the CUDA libraries if there is a GPU, and keeps each GPU whose self-check agrees with
// `cpu`, which must be idle. Each compiles kernels on about as many threads as `cpu` has, and keeps
// them in `kernel_folder` unless that is empty.
CudaDevices FindCudaDevices(Device& cpu, const std::string& kernel_folder, cuda::Tuning tuning);

}  // namespace halfpipe
