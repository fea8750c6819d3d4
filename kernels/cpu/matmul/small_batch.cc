// Batches of matrices so small that setting up the blocking for each would take longer than
// multiplying it. Both operands are packed whole, in L1.
#include <algorithm>
#include <string>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/matmul/blocking.h"
#include "kernels/cpu/matmul/row_groups.h"
#include "kernels/cpu/matmul/strategy.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {
namespace {

using simd::Matrix;
using simd::Microkernels;
using simd::Prefetcher;

// Limits that let the packed operands of one product share L1 with the sums of the whole batch.
constexpr int64_t kMostFactorFloats = 4096;
constexpr int64_t kMostSums = 4096;

// The number of elements from a matrix's first to its last, gaps included. A negative stride gives
// a huge number, which rules out packing across lanes.
int64_t SpanOf(const Matrix& matrix, int64_t rows, int64_t columns) {
  if (matrix.row_stride < 0 || matrix.column_stride < 0) return kMaxElements;
  return (rows - 1) * matrix.row_stride + (columns - 1) * matrix.column_stride + 1;
}

// Each lane of a vector works on a matrix of its own.
absl::StatusOr<Strip> AcrossLanes(const Batch& batch, const Microkernels& micro) {
  const auto& [a, b, rows, columns, depth] = batch.first;
  const int64_t a_span = SpanOf(a, rows, depth);
  const int64_t b_span = SpanOf(b, depth, columns);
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

absl::StatusOr<Strip> OneByOne(const Batch& batch, const Microkernels& micro) {
  const auto& [a, b, rows, columns, depth] = batch.first;
  const int64_t width = RoundUp(columns, micro.lanes);
  const Microkernels::ByRows& kernels = micro.on_panel[width / micro.lanes - 1];
  // The microkernel stores whole vectors, so each row's padding overwrites the start of the next.
  // That is safe because it stores rows in order. The last row needs room for its padding.
  const int64_t sum_floats = batch.count * rows * columns + width;
  HP_ASSIGN_OR_RETURN(float* panel, PackingScratch(depth * (width + rows) + sum_floats));
  float* packed_a = panel + depth * width;
  float* sums = packed_a + depth * rows;
  std::fill(panel, packed_a, 0.0F);

  const RowGroups groups(rows);
  Prefetcher none;
  for (int64_t index = 0; index < batch.count; ++index) {
    simd::WidenMatrix(batch[index].a, rows, depth, packed_a, depth, none);
    simd::WidenMatrix(batch[index].b, depth, columns, panel, width, none);
    const simd::MicroProduct whole{.a = packed_a,
                                   .a_pitch = depth,
                                   .b = panel,
                                   .depth = depth,
                                   .c = sums + index * rows * columns,
                                   .c_pitch = columns,
                                   .starts_chain = true};
    groups.ForEach(whole, [&](const simd::MicroProduct& part, int64_t part_rows) {
      kernels[part_rows - 1](part, none);
    });
  }
  return StripOfFloats(sums, columns);
}

class SmallBatchStrategy : public Strategy {
 public:
  std::string name() const override { return "small batch"; }

  bool CanRun(const Batch& shape) const override {
    const auto& [a, b, rows, columns, depth] = shape.first;
    const int64_t width = RoundUp(columns, simd::BestMicrokernels().lanes);
    return width <= PanelColumns() && rows <= PanelTiling().most_rows &&
           rows * columns <= kMostSums && depth <= kMostFactorFloats / (width + rows);
  }

  bool IsFastFor(const Batch& shape) const override { return CountPerCall(shape) > 1; }

  Tiling TilingFor(const Batch& shape) const override {
    Tiling tiling = PanelTiling();
    tiling.least_rows = shape.first.rows;  // so that no tile cuts a matrix
    tiling.most_products = CountPerCall(shape);
    return tiling;
  }

  absl::StatusOr<Strip> Multiply(const Batch& batch, Strip /*output*/) const override {
    return OneByOne(batch, simd::BestMicrokernels());
  }

 protected:
  static int64_t CountPerCall(const Batch& shape) {
    return std::min(shape.count, kMostSums / (shape.first.rows * shape.first.columns));
  }
};

class AcrossLanesStrategy final : public SmallBatchStrategy {
 public:
  std::string name() const override { return "small batch across lanes"; }

  bool CanRun(const Batch& shape) const override {
    return SmallBatchStrategy::CanRun(shape) && ElementsPerLane(shape.first) <= kMostFactorFloats;
  }

  bool IsFastFor(const Batch& shape) const override {
    // Beyond this, transposing every element takes longer than partly empty vectors do.
    constexpr int64_t kMostElements = 256;
    return SmallBatchStrategy::IsFastFor(shape) &&
           2 * CountPerCall(shape) >= simd::BestMicrokernels().lanes &&
           ElementsPerLane(shape.first) <= kMostElements;
  }

  absl::StatusOr<Strip> Multiply(const Batch& batch, Strip /*output*/) const override {
    return AcrossLanes(batch, simd::BestMicrokernels());
  }

 private:
  static int64_t ElementsPerLane(const Product& product) {
    const auto& [a, b, rows, columns, depth] = product;
    return SpanOf(a, rows, depth) + SpanOf(b, depth, columns) + rows * columns;
  }
};

}  // namespace

const Strategy& SmallBatch() {
  static const SmallBatchStrategy strategy;
  return strategy;
}

const Strategy& SmallBatchAcrossLanes() {
  static const AcrossLanesStrategy strategy;
  return strategy;
}

}  // namespace halfpipe::cpu
