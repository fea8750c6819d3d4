#include "kernels/cpu/matmul/symmetry.h"

#include <algorithm>
#include <utility>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/scratch.h"
#include "kernels/simd/matmul/widen_matrix.h"

namespace halfpipe::cpu {

bool IsGram(const LoopNest& nest, const ProductStep& product) {
  if (product.left.size() > 1 || product.right.size() > 1) return false;
  const Access& left = nest.accesses[product.left.front().access];
  const Access& right = nest.accesses[product.right.front().access];
  const size_t m = nest.shape.size() - 2;
  Layout transposed = right.layout;
  std::swap(transposed.strides[m], transposed.strides[m + 1]);
  return left.buffer == right.buffer && left.layout == transposed &&
         nest.shape[m] == nest.shape[m + 1] &&
         product.left.front().depth_stride == product.right.front().depth_stride;
}

std::optional<Symmetry> Symmetry::Of(const StepContext& context, const ProductStep& product) {
  const LoopNest& nest = context.nest;
  const int64_t size = nest.shape.back();
  if (size <= kMostTriangleRows || size > context.most_share_rows ||
      product.depth < kLeastSymmetricDepth || nest.Has(Instruction::Kind::kYield) ||
      !IsGram(nest, product)) {
    return std::nullopt;
  }
  // A temporary that is larger than the operand had better stay in small bands.
  const auto is_temporary = [&](const Access& access) {
    return access.is_written && context.plan.buffers[access.buffer].cell >= 0;
  };
  if (size > product.depth && std::ranges::any_of(nest.accesses, is_temporary)) return std::nullopt;
  return Symmetry(product.left.front().access, product.right.front().access, size);
}

Tiling Symmetry::Adjusted(Tiling tiling) const {
  constexpr int64_t kTilesDown = 8;
  // With fewer, packing a tile's columns costs more than the triangle saves.
  constexpr int64_t kLeastRows = 48;
  tiling.good_rows = size_;
  tiling.least_rows = tiling.row_step = Interleaving::kRows;
  tiling.most_rows =
      std::clamp(RoundUp(size_ / kTilesDown, tiling.row_step), kLeastRows, 4 * kLeastRows);
  return tiling;
}

bool Symmetry::HoldsFor(const Share& share) const {
  return share.begin % size_ == 0 && share.end % size_ == 0 &&
         share.memory->RegionOf(left_).data == share.memory->RegionOf(right_).data;
}

Rect Symmetry::UpperPart(Rect area) const {
  const int64_t skipped = std::clamp<int64_t>(area.row % size_ - area.column, 0, area.columns);
  area.column += skipped;
  area.columns -= skipped;
  return area;
}

absl::Status Symmetry::Mirror(const Kernel& kernel, const Share& share, const Rect& area,
                              const Strip& sums) const {
  const int64_t row = area.row % size_;
  const int64_t skipped = std::max<int64_t>(row + area.rows - area.column, 0);
  if (skipped >= area.columns) return absl::OkStatus();
  const Rect image{area.row - row + area.column + skipped, area.columns - skipped, row, area.rows};
  return TakeTransposedSums(kernel, share, image,
                            {sums.data + skipped * SizeOf(DType::kF32), sums.pitch});
}

absl::Status TakeTransposedSums(const Kernel& kernel, const Share& share, const Rect& area,
                                const Strip& sums) {
  thread_local Scratch scratch;
  HP_ASSIGN_OR_RETURN(float* rows, scratch.Get<float>(area.rows * area.columns));
  const simd::Matrix from{sums.data, DType::kF32, 1, sums.pitch / SizeOf(DType::kF32)};
  simd::Prefetcher none;
  simd::WidenMatrix(from, area.rows, area.columns, rows, area.columns, none);
  return kernel.TakeSums(share, area, StripOfFloats(rows, area.columns));
}

}  // namespace halfpipe::cpu
