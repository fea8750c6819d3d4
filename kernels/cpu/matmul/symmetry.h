// A Gram matrix, such as `x.T @ x`, is symmetric bit for bit, so only half of it needs computing.
#pragma once

#include <cstdint>
#include <optional>

#include "absl/status/status.h"
#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/matmul/strategy.h"

namespace halfpipe::cpu {

// With less depth, computing a sum is no slower than moving one.
inline constexpr int64_t kLeastSymmetricDepth = 128;
// Up to this size a Gram matrix is one tile, for Triangle().
inline constexpr int64_t kMostTriangleRows = 128;

// Whether the operands are one another's transposes.
bool IsGram(const LoopNest& nest, const ProductStep& product);

// For a larger one. The tiles compute only what is on or above the diagonal, and each also delivers
// its mirror image.
class Symmetry {
 public:
  // None unless the product is symmetric, and gains from it.
  static std::optional<Symmetry> Of(const StepContext& context, const ProductStep& product);

  // Asks for whole matrices in a band, and for tiles of few rows, which follow the diagonal
  // closely.
  Tiling Adjusted(Tiling tiling) const;

  // Whether the share has whole matrices, and both operands are one buffer there. They may not be,
  // since steps that differ only in their buffers have the same kernel.
  bool HoldsFor(const Share& share) const;

  // The part of a tile to compute, which may have no columns.
  Rect UpperPart(Rect area) const;
  // Gives `kernel` the mirror image of the sums of an upper part, where no other tile has it.
  absl::Status Mirror(const Kernel& kernel, const Share& share, const Rect& area,
                      const Strip& sums) const;

 private:
  Symmetry(int left, int right, int64_t size) : left_(left), right_(right), size_(size) {}

  int left_;  // an access, as `right_` is
  int right_;
  int64_t size_;  // the rows of a matrix, and its columns
};

// Kernel::TakeSums() for sums that have a row for each column of `area`.
absl::Status TakeTransposedSums(const Kernel& kernel, const Share& share, const Rect& area,
                                const Strip& sums);

}  // namespace halfpipe::cpu
