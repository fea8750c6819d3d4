// Gram matrices that are small enough for one tile; see symmetry.h for the others. The one operand
// is widened once, a few rows at a time, and serves as both factors. Only the vectors on and above
// the diagonal are computed.
#include <algorithm>
#include <string>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/common/grid.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/matmul/strategies/matrices.h"
#include "kernels/cpu/matmul/strategy.h"
#include "kernels/cpu/matmul/symmetry.h"
#include "kernels/simd/matmul/microkernel.h"
#include "kernels/simd/matmul/strided_product.h"

namespace halfpipe::cpu {
namespace {

// The triangle's edge is a staircase with steps of this many rows and columns, which are whole
// vectors.
constexpr int64_t kStair = 16;

// The rows of `block` and of `sums` are `pitch` long, which is whole stairs.
void AddUpperTriangle(const float* block, int64_t depth, int64_t size, int64_t pitch, float* sums,
                      simd::Prefetchers& ahead) {
  const int64_t panel = PanelColumns();
  for (int64_t row = 0; row < size; row += kStair) {
    for (int64_t column = row; column < pitch; column += panel) {
      const Strip part = StripOfFloats(sums + row * pitch + column, pitch);
      simd::MultiplyStrided({.rows = std::min(kStair, size - row),
                             .columns = std::min(panel, pitch - column),
                             .depth = depth,
                             .a = {block + row, 0, 1, pitch},
                             .b = {block + column, 0, pitch},
                             .sums = part.data,
                             .sums_pitch = part.pitch,
                             .c = part.data,
                             .c_pitch = part.pitch,
                             .c_end = part.Row(kStair)},
                            ahead);
    }
  }
}

void CopySymmetric(const float* upper, int64_t size, int64_t pitch, float* to) {
  const simd::Matrix from = simd::MatrixOfFloats(upper, pitch);
  simd::Prefetcher none;
  for (int64_t row = 0; row < size; row += kStair) {
    const int64_t rows = std::min(kStair, size - row);
    simd::WidenMatrix(from.Transposed().From(row, 0), rows, row, to + row * size, size, none);
    simd::WidenMatrix(from.From(row, row), rows, size - row, to + row * size + row, size, none);
  }
}

// Returns b.T @ b for each `b` of the batch.
absl::StatusOr<Strip> MultiplyGram(const Batch& batch) {
  const int64_t size = batch.first.rows;
  const int64_t depth = batch.first.depth;
  const int64_t pitch = RoundUp(size, kStair);
  const int64_t step = EvenPart(depth, Caches().l1 / 2 / pitch, simd::kStridedDepthPerTick);
  const int64_t ticks = size / simd::kStridedRowsPerTick * step / simd::kStridedDepthPerTick;
  HP_ASSIGN_OR_RETURN(float* block,
                      PackingScratch((step + pitch) * pitch + batch.count * size * size));
  float* upper = block + step * pitch;
  float* sums = upper + pitch * pitch;
  for (int64_t index = 0; index < batch.count; ++index) {
    std::fill(block, sums, 0.0F);
    const simd::Matrix b = batch[index].b;
    for (int64_t k = 0; k < depth; k += step) {
      const int64_t rows = std::min(step, depth - k);
      Matrices{b.From(k, 0), 1, 0, rows, size}.Pack(block, pitch);
      simd::Prefetchers ahead = {
          Matrices{b.From(k + rows, 0), 1, 0, step, size}.PrefetcherFor(ticks)};
      AddUpperTriangle(block, rows, size, pitch, upper, ahead);
    }
    CopySymmetric(upper, size, pitch, sums + index * size * size);
  }
  return StripOfFloats(sums, size);
}

class TriangleStrategy final : public Strategy {
 public:
  std::string name() const override { return "upper triangle"; }

  bool CanRun(const Batch& shape) const override {
    return shape.is_gram && shape.first.rows <= kMostTriangleRows && Stationary().CanRun(shape);
  }

  bool IsFastFor(const Batch& shape) const override {
    // A single product is better cut among the workers.
    return shape.count > 1 && shape.first.rows >= 2 * kStair &&
           shape.first.depth >= kLeastSymmetricDepth;
  }

  Tiling TilingFor(const Batch& shape) const override {
    Tiling tiling = Stationary().TilingFor(shape);
    tiling.least_rows = tiling.most_rows = tiling.column_step = shape.first.rows;
    tiling.row_step = 1;
    return tiling;
  }

  absl::StatusOr<Strip> Multiply(const Batch& batch, Output output) const override {
    // A band may cut the matrix, and a step with two different operands may share the kernel.
    const Product& first = batch.first;
    const bool is_gram = first.a.data == first.b.data && first.rows == first.columns;
    return is_gram ? MultiplyGram(batch) : Stationary().Multiply(batch, output);
  }
};

}  // namespace

const Strategy& Triangle() {
  static const TriangleStrategy strategy;
  return strategy;
}

}  // namespace halfpipe::cpu
