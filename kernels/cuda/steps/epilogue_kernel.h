// A hand-written kernel that computes what a step's tape receives. The tape is its epilogue, unless
// it has too many arguments for that. It is then a second launch, and the values pass through
// scratch.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/steps/fused_kernel.h"
#include "kernels/cuda/steps/tape_step.h"

namespace halfpipe::cuda {

class EpilogueKernel {
 public:
  // `own_bytes` is the size of the body's Arguments.
  EpilogueKernel(const StepContext& context, const KernelBody& body, int64_t own_bytes);
  EpilogueKernel(const EpilogueKernel&) = delete;
  EpilogueKernel& operator=(const EpilogueKernel&) = delete;

  // If so, a chunk takes an f32 of scratch for each element.
  bool needs_scratch() const { return tape_.has_value(); }
  std::vector<const std::string*> sources() const;
  int64_t heap_bytes() const;

  // As FusedKernel::Launch().
  absl::Status Launch(const LaunchContext& launch, const Grid& grid, std::span<const std::byte> own,
                      const Box& chunk, std::span<const View> views) const;

 private:
  std::optional<FusedKernel> fused_;  // always set
  // If the tape is a kernel of its own, the epilogue only passes the values on.
  std::optional<StepTape> tape_;
  LoopNest passing_on_;
};

}  // namespace halfpipe::cuda
