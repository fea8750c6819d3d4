// Tests that target the paths of the CUDA kernels. They run on the fake, and on real GPUs as part
// of the GPU test bundle.
#pragma once

#include <functional>
#include <memory>
#include <ostream>
#include <string>

#include "gtest/gtest.h"
#include "kernels/cuda/driver/tuning.h"
#include "kernels/runtime/device.h"

namespace halfpipe::cuda {

// Cuts a tensor of a few hundred elements in every way that the default cuts a large one.
inline constexpr Tuning kTinyTuning = {.staging_bytes = 200,
                                       .band_transfer_bytes = 600,
                                       .band_scratch_bytes = 1000,
                                       .band_work = 2000,
                                       .chunk_elements = 150,
                                       .segment_length = 40,
                                       .slice_depth = 12,
                                       .packed_bytes = 0};

struct KernelSuiteOptions {
  std::string name;
  std::function<std::unique_ptr<Device>(const Tuning&)> open;
  int random_programs = 0;
  // Each draws 12,000 f32 inputs for every function.
  int accuracy_seeds = 1;
  FastPaths fast_paths;  // those that the device has

  friend void PrintTo(const KernelSuiteOptions& options, std::ostream* out) {
    *out << options.name;
  }
};

class KernelSuite : public ::testing::TestWithParam<KernelSuiteOptions> {
 protected:
  KernelSuite();

  const std::unique_ptr<Device> usual_;
  const std::unique_ptr<Device> tiny_;
};

}  // namespace halfpipe::cuda
