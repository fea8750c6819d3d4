#include "kernels/cpu/matmul/small_batch.h"

#include <algorithm>

#include "kernels/base/status_macros.h"
#include "kernels/cpu/matmul/row_groups.h"
#include "kernels/simd/matmul/microkernel.h"

namespace halfpipe::cpu {
namespace {

using simd::Matrix;
using simd::Microkernels;
using simd::Prefetcher;

// The factors of one product share L1 with the sums of all.
constexpr int64_t kMostFactorFloats = 4096;
constexpr int64_t kMostSums = 4096;

Matrix Nth(Matrix first, int64_t index, int64_t stride) {
  first.data += index * stride * SizeOf(first.dtype);
  return first;
}

// The elements from a matrix's first to its last. One that runs backwards counts as vast.
int64_t SpanOf(const Matrix& matrix, int64_t rows, int64_t columns) {
  if (matrix.row_stride < 0 || matrix.column_stride < 0) return kMaxElements;
  return (rows - 1) * matrix.row_stride + (columns - 1) * matrix.column_stride + 1;
}

// Each lane of a vector works on a matrix of its own.
absl::StatusOr<Strip> SideBySide(const Batch& batch, int64_t a_span, int64_t b_span,
                                 const Microkernels& micro) {
  const auto& [a, b, rows, columns, depth] = batch.first;
  const int64_t lanes = micro.lanes;
  const int64_t each = rows * columns;
  HP_ASSIGN_OR_RETURN(float* a_lanes,
                      PackingRoom((a_span + b_span + each) * lanes + batch.count * each));
  float* b_lanes = a_lanes + a_span * lanes;
  float* c_lanes = b_lanes + b_span * lanes;
  float* sums = c_lanes + each * lanes;
  std::fill(a_lanes, c_lanes, 0.0F);

  Prefetcher none;
  for (int64_t first = 0; first < batch.count; first += lanes) {
    const int64_t count = std::min(lanes, batch.count - first);
    const auto spread = [&](const Matrix& factor, int64_t stride, int64_t span, float* to) {
      const Matrix spans{Nth(factor, first, stride).data, factor.dtype, 1, stride};
      simd::WidenMatrix(spans, span, count, to, lanes, none);
    };
    spread(a, batch.a_stride, a_span, a_lanes);
    spread(b, batch.b_stride, b_span, b_lanes);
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
  return Strip{reinterpret_cast<std::byte*>(sums), columns * int64_t{sizeof(float)}};
}

absl::StatusOr<Strip> OneByOne(const Batch& batch, const Microkernels& micro) {
  const auto& [a, b, rows, columns, depth] = batch.first;
  const int64_t width = RoundUp(columns, micro.lanes);
  const Microkernels::ByRows& kernels = micro.on_panel[width / micro.lanes - 1];
  // Each row's spare lanes land on the next row. So rows are stored in order, which a microkernel
  // does, and the last is followed by room for them.
  const int64_t sum_floats = batch.count * rows * columns + width;
  HP_ASSIGN_OR_RETURN(float* panel, PackingRoom(depth * (width + rows) + sum_floats));
  float* packed_a = panel + depth * width;
  float* sums = packed_a + depth * rows;
  std::fill(panel, packed_a, 0.0F);

  const RowGroups groups(rows);
  Prefetcher none;
  for (int64_t index = 0; index < batch.count; ++index) {
    simd::WidenMatrix(Nth(a, index, batch.a_stride), rows, depth, packed_a, depth, none);
    simd::WidenMatrix(Nth(b, index, batch.b_stride), depth, columns, panel, width, none);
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
  return Strip{reinterpret_cast<std::byte*>(sums), columns * int64_t{sizeof(float)}};
}

}  // namespace

int64_t MostInBatch(const Product& product) {
  const int64_t width = RoundUp(product.columns, simd::BestMicrokernels().lanes);
  if (width > PanelColumns() || product.depth > kMostFactorFloats / (width + product.rows))
    return 0;
  return kMostSums / (product.rows * product.columns);
}

absl::StatusOr<Strip> MultiplyBatch(const Batch& batch) {
  // Beyond this, transposing every element takes longer than part-empty vectors do.
  constexpr int64_t kMostSideBySide = 256;
  const Microkernels& micro = simd::BestMicrokernels();
  const auto& [a, b, rows, columns, depth] = batch.first;
  const int64_t a_span = SpanOf(a, rows, depth);
  const int64_t b_span = SpanOf(b, depth, columns);
  if (2 * batch.count >= micro.lanes && a_span + b_span + rows * columns <= kMostSideBySide) {
    return SideBySide(batch, a_span, b_span, micro);
  }
  return OneByOne(batch, micro);
}

}  // namespace halfpipe::cpu
