// Finds the elements of a product's operand, which is in several buffers if it is a concat.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "kernels/cpu/common/kernel.h"
#include "kernels/cpu/tape/walk.h"
#include "kernels/simd/matmul/widen_matrix.h"

namespace halfpipe::cpu {

// Both operands are seen as matrices of lines along K: the rows of the left one, and the columns of
// the right one. A seam is where two parts meet.
class Operand {
 public:
  // What one part holds from some element on.
  struct Block {
    simd::Matrix matrix;
    // From one matrix to the next along the innermost batch axis, in elements.
    int64_t batch_stride = 0;
    // The distance to the next seam: in matrices along that axis, in lines, and along K.
    int64_t products = kMaxElements;
    int64_t lines = kMaxElements;
    int64_t depth = 0;
  };

  enum class Side : uint8_t { kLeft, kRight };

  // `walks` has one for each access of `nest`.
  Operand(const LoopNest& nest, std::span<const Walk> walks, const ProductStep::Factor& factor,
          Side side);

  // Whether it is one part, whose lines are contiguous along K.
  bool has_plain_lines() const { return !has_seams() && factor_.front().depth_stride == 1; }
  DType first_dtype() const { return walks_[factor_.front().access].dtype; }
  // The rows of one matrix of the batch.
  int64_t matrix_rows() const { return nest_.shape[m_axis()]; }
  bool has_seams() const { return factor_.size() > 1; }
  // Whether the seams cut each matrix, instead of running between matrices.
  bool has_inner_seams() const { return has_seams() && seam_axis_ >= m_axis(); }

  // The type and strides of the part that holds the most elements, with no data.
  Block LargestPart() const;
  // Starts at depth `k` of the line that the corner of `area`, a part of the result, is made from.
  Block At(const BandMemory& memory, const Rect& area, int64_t k = 0) const;
  // Copies the lines of `area`, which lies in one matrix, and the same lines of the next
  // `count` - 1 matrices, to dense f32 at `to`.
  Block Join(const BandMemory& memory, const Rect& area, int64_t count, float* to) const;

 private:
  size_t m_axis() const { return nest_.shape.size() - 2; }
  size_t line_axis() const { return m_axis() + (side_ == Side::kLeft ? 0 : 1); }
  Block ShapeOf(const ProductStep::Part& part) const;

  const LoopNest& nest_;
  const std::span<const Walk> walks_;
  const ProductStep::Factor& factor_;
  const Side side_;
  // The axis of the nest that the parts divide. K counts as the one after the last.
  size_t seam_axis_;
};

}  // namespace halfpipe::cpu
