// Devices on the fake.
#pragma once

#include <memory>

#include "kernels/cuda/gpu_device.h"
#include "kernels/cuda/testing/fake_cuda.h"

namespace halfpipe::cuda::fake {

inline absl::StatusOr<std::unique_ptr<Device>> TryOpenGpu(int ordinal, const Tuning& tuning = {}) {
  const Driver driver = FakeDriver();
  return OpenGpuDevice(driver, ordinal,
                       std::make_shared<Compiler>(driver, tuning.kernel_cache_bytes), tuning);
}

inline std::unique_ptr<Device> OpenGpu(int ordinal, const Tuning& tuning = {}) {
  return TryOpenGpu(ordinal, tuning).value();
}

}  // namespace halfpipe::cuda::fake
