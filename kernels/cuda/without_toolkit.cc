// FindCudaDevices() for a build that has no CUDA toolkit.
#include "kernels/cuda/cuda_devices.h"

namespace halfpipe {

CudaDevices FindCudaDevices(Device& /*cpu*/, const std::string& /*kernel_folder*/,
                            cuda::Tuning /*tuning*/) {
  CudaDevices found;
  found.problems.emplace_back(
      "this server was built without CUDA; install the toolkit and configure with "
      "-DHALFPIPE_CUDA=ON");
  return found;
}

}  // namespace halfpipe
