// A product together with the tape that is its epilogue, whether that stores the sums or ranks
// them.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "kernels/cuda/steps/fused_kernel.h"
#include "kernels/cuda/steps/matmul/multiplier.h"
#include "kernels/cuda/steps/matmul/product_scheme.h"
#include "kernels/cuda/steps/tape_step.h"

namespace halfpipe::cuda {

// It has two routes. On one, a single kernel multiplies and runs the tape. On the other, which
// takes any product, cuBLASLt leaves a chunk of sums in scratch for the tape's own kernel.
class StepProduct {
 public:
  StepProduct(const StepContext& context, const ProductStep& product);

  // These three are as in StepKernel.
  std::vector<const std::string*> sources() const;
  Work work() const;
  // If the tape yields, its values go to `yielded`, which covers the box.
  absl::Status Enqueue(const LaunchContext& launch, const Shape& shape, std::span<const View> views,
                       const View& yielded = {}) const;

  int64_t heap_bytes() const { return tape_.heap_bytes() + (fused_ ? fused_->heap_bytes() : 0); }
  const LoopNest& nest() const { return context_.nest; }
  const StepTape& tape() const { return tape_; }
  int64_t depth() const { return product_.depth; }

  // Whether the two have the same shape, and the same kernel for the first route.
  bool IsLike(const StepProduct& other) const;
  // That route's kernel for so many products like this one, if there is one.
  std::optional<FusedKernel> MakeFusedKernel(int siblings) const;
  // Whether that kernel can take the box.
  bool CanFuse(const LaunchContext& launch, const Shape& shape, std::span<const View> views) const;
  // If so, this appends the product's arguments to the kernel's parameter, and returns its blocks.
  absl::StatusOr<Grid> AddArguments(const LaunchContext& launch, const Shape& shape,
                                    std::span<const View> views, const View& yielded,
                                    std::vector<std::byte>& parameter) const;

 private:
  absl::Status EnqueueWithCublas(const LaunchContext& launch, const Shape& shape,
                                 std::span<const View> views, const View& yielded) const;
  // Where the sums go, if the tape does nothing but store or yield them as floats.
  std::optional<Matrices> PlainTarget(std::span<const View> views, const View& yielded) const;

  const StepContext context_;
  const ProductStep& product_;
  const StepTape tape_;
  const std::optional<ProductScheme> scheme_;
  const std::optional<FusedKernel> fused_;
};

// The parts of an operand that a box of this `shape` reads.
std::vector<OperandPart> PartsOf(const StepContext& context, const ProductStep::Factor& factor,
                                 const Shape& shape, std::span<const View> views);

// Calls `enqueue` with false, and again with true if cuBLASLt had no algorithm for that. The flag
// is for a Multiplier. Starting over is safe, since no step reads what it writes.
absl::Status TryThenConservatively(absl::FunctionRef<absl::Status(bool conservative)> enqueue);

// One chunk's sums, in f32.
absl::StatusOr<ScratchArray> SumsOf(const LaunchContext& launch, const Multiplier& multiplier,
                                    const Box& chunk);

}  // namespace halfpipe::cuda
