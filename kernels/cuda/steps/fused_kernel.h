// A hand-written kernel with a step's tape as its epilogue, so that what the tape receives never
// goes through the GPU's memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "kernels/cuda/steps/step_kernel.h"

namespace halfpipe::cuda {

class FusedKernel {
 public:
  // `own_bytes` is the size of the body's Arguments. Returns nullopt if the tape's arguments do not
  // fit beside them.
  static std::optional<FusedKernel> Make(const StepContext& context, const KernelBody& body,
                                         int64_t own_bytes);

  const std::string& source() const { return kernel_.source; }
  size_t source_hash() const { return source_hash_; }
  int64_t heap_bytes() const { return kernel_.heap_bytes(); }

  // `own` is the body's Arguments, and the rest is as for StepTape::Launch(). The epilogue's index
  // space is the chunk.
  absl::Status Launch(const LaunchContext& launch, const Grid& grid, std::span<const std::byte> own,
                      const Box& chunk, std::span<const View> views,
                      const View& yielded = {}) const;

  // The same in two parts, for a kernel with siblings: each adds its arguments to the parameter.
  absl::Status AddArguments(const LaunchContext& launch, std::span<const std::byte> own,
                            const Box& chunk, std::span<const View> views, const View& yielded,
                            std::vector<std::byte>& parameter) const;
  absl::Status Launch(const LaunchContext& launch, const Grid& grid,
                      std::span<const std::byte> parameter) const;

 private:
  FusedKernel(const LoopNest& nest, TapeKernel kernel)
      : nest_(&nest),
        kernel_(std::move(kernel)),
        source_hash_(std::hash<std::string>()(kernel_.source)) {}

  const LoopNest* nest_;
  TapeKernel kernel_;
  size_t source_hash_;
};

}  // namespace halfpipe::cuda
