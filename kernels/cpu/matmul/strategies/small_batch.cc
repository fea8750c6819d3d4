// Batches of tiny matrices, with one in each lane of a vector. That transposes all their elements,
// so it pays only where the right operands would have to be transposed one by one, or are single
// columns.
#include <algorithm>
#include <string>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/matmul/strategies/matrices.h"
#include "kernels/cpu/matmul/strategy.h"
#include "kernels/simd/matmul/microkernel.h"
#include "kernels/simd/matmul/strided_product.h"

namespace halfpipe::cpu {
namespace {

using simd::Matrix;
using simd::Microkernels;
using simd::Prefetcher;

// Limits that let the packed operands of one product share L1 with the sums of the whole batch.
constexpr int64_t kMostFactorFloats = 4096;
constexpr int64_t kMostSums = 4096;

absl::StatusOr<Strip> AcrossLanes(const Batch& batch, const Microkernels& micro) {
  const auto& [a, b, rows, columns, depth] = batch.first;
  const int64_t a_span = Matrices{a, 1, 0, rows, depth}.span();
  const int64_t b_span = Matrices{b, 1, 0, depth, columns}.span();
  const int64_t lanes = micro.lanes;
  const int64_t each = rows * columns;
  HP_ASSIGN_OR_RETURN(float* a_lanes,
                      PackingScratch((a_span + b_span + each) * lanes + batch.count * each));
  float* b_lanes = a_lanes + a_span * lanes;
  float* c_lanes = b_lanes + b_span * lanes;
  float* sums = c_lanes + each * lanes;
  std::fill(a_lanes, c_lanes, 0.0F);

  Prefetcher none;
  for (int64_t first = 0; first < batch.count; first += lanes) {
    const int64_t count = std::min(lanes, batch.count - first);
    const auto spread = [&](const Matrix& factor, int64_t stride, int64_t span, float* to) {
      simd::WidenMatrix(factor.WithStrides(1, stride), span, count, to, lanes, none);
    };
    spread(batch[first].a, batch.a_stride, a_span, a_lanes);
    spread(batch[first].b, batch.b_stride, b_span, b_lanes);
    std::fill(c_lanes, sums, 0.0F);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t column = 0; column < columns; ++column) {
        micro.multiply_lanes(a_lanes + row * a.row_stride * lanes, a.column_stride,
                             b_lanes + column * b.column_stride * lanes, b.row_stride, depth,
                             c_lanes + (row * columns + column) * lanes);
      }
    }
    simd::WidenMatrix(simd::MatrixOfFloats(c_lanes, lanes).Transposed(), count, each,
                      sums + first * each, each, none);
  }
  return StripOfFloats(sums, columns);
}

class AcrossLanesStrategy final : public Strategy {
 public:
  std::string name() const override { return "small batch across lanes"; }

  bool CanRun(const Batch& shape) const override {
    return shape.first.rows <= PanelTiling().most_rows &&
           ElementsPerLane(shape.first) <= kMostFactorFloats;
  }

  bool IsFastFor(const Batch& shape) const override {
    if (2 * CountPerCall(shape) < std::max<int64_t>(simd::BestMicrokernels().lanes, 4))
      return false;
    const Product& product = shape.first;
    // 16-bit elements are transposed twice as fast. That pays for more of them, if the columns
    // would otherwise leave even the shortest vector partly empty.
    const bool is_narrow = IsHalf(product.a.dtype) && product.columns < simd::kStridedLeastLanes;
    // Beyond this, a matrix is large enough to be transposed by itself.
    const int64_t most_elements = is_narrow ? 256 : 160;
    // Fewer are transposed one at a time.
    constexpr int64_t kLeastElements = 32;
    const int64_t elements = ElementsPerLane(product);
    if (elements > most_elements) return false;
    if (product.columns == 1) return is_narrow && elements >= kLeastElements;
    return product.b.column_stride != 1;
  }

  Tiling TilingFor(const Batch& shape) const override {
    Tiling tiling = PanelTiling();
    tiling.least_rows = shape.first.rows;  // so that no tile cuts a matrix
    tiling.most_products = CountPerCall(shape);
    return tiling;
  }

  absl::StatusOr<Strip> Multiply(const Batch& batch, Output /*output*/) const override {
    return AcrossLanes(batch, simd::BestMicrokernels());
  }

 private:
  static int64_t CountPerCall(const Batch& shape) {
    return std::min(shape.count, kMostSums / (shape.first.rows * shape.first.columns));
  }
  static int64_t ElementsPerLane(const Product& product) {
    const auto& [a, b, rows, columns, depth] = product;
    return Matrices{a, 1, 0, rows, depth}.span() + Matrices{b, 1, 0, depth, columns}.span() +
           rows * columns;
  }
};

}  // namespace

const Strategy& SmallBatchAcrossLanes() {
  static const AcrossLanesStrategy strategy;
  return strategy;
}

}  // namespace halfpipe::cpu
